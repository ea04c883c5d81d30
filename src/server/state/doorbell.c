#include "server/state/doorbell.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "server/state/loop.h"
#include "server/state/run_folder.h"

static int ends[2] = {-1, -1};
static struct event *rung;

static void empty(int descriptor, short events, void *unused)
{
    (void)events, (void)unused;
    char rings[PIPE_BUF];
    (void)!read(descriptor, rings, sizeof rings);
}

void doorbell_open(void)
{
    if (!run_pipe_open("doorbell", ends) || !(rung = loop_watch(ends[0], empty, NULL)))
        log_error("the server cannot open a pipe: %s; raise `ulimit -n`", strerror(errno));
}

int doorbell_file(void)
{
    return ends[1];
}
