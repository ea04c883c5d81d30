#include "nvml/worker/pids.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "manager/roster.h"

struct standing {
    unsigned depth;  // how many pid namespaces hold the process, as /proc sees it; 0 if unknown
    unsigned own_id; // in the innermost
    ino_t innermost; // 0 if this user may not look
};

static pid_t viewer; // the client
static struct standing viewer_standing;
static unsigned server_depth;

static struct standing standing_of(pid_t pid)
{
    static const char label[] = "NSpid:";
    struct standing standing = {0};
    char text[512];
    struct stat facts;
    snprintf(text, sizeof text, "/proc/%d/ns/pid", pid);
    if (stat(text, &facts) == 0)
        standing.innermost = facts.st_ino;
    snprintf(text, sizeof text, "/proc/%d/status", pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return standing;
    while (!standing.depth && fgets(text, sizeof text, file)) {
        char *at = text + strlen(label);
        if (strncmp(text, label, strlen(label)) == 0)
            for (unsigned long id; (id = strtoul(at, &at, 10)); standing.depth++)
                standing.own_id = (unsigned)id;
    }
    fclose(file);
    if (!standing.depth) // a sandbox's /proc may lack the line
        standing = (struct standing){1, (unsigned)pid, standing.innermost};
    return standing;
}

void pids_open(int client_socket)
{
    viewer = peer_process(client_socket);
    viewer_standing = standing_of(viewer);
    server_depth = standing_of(getpid()).depth;
}

bool pid_for_client(unsigned *pid)
{
    pid_t process = (pid_t)*pid;
    roster_find(WORKER_ROSTER_FD, process, &process);
    if (!viewer || !process)
        return false;
    if (viewer_standing.depth == server_depth) { // so the client sees all that the server sees
        *pid = (unsigned)process;
        return true;
    }
    struct standing standing = standing_of(process);
    *pid = standing.own_id;
    return standing.depth &&
           (process == viewer ||
            (standing.innermost && standing.innermost == viewer_standing.innermost));
}
