#include "link/conduit.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static ssize_t after_error(void)
{
    return errno == EAGAIN || errno == EINTR ? 0 : -1;
}

static ssize_t plain_read(struct conduit *conduit, void *bytes, size_t size)
{
    if (!size)
        return 0;
    ssize_t moved = recv(conduit->socket, bytes, size, MSG_DONTWAIT);
    if (moved < 0)
        return after_error();
    return moved ? moved : -1;
}

static ssize_t plain_write(struct conduit *conduit, const void *bytes, size_t size)
{
    ssize_t moved = send(conduit->socket, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    return moved < 0 ? after_error() : moved;
}

static void plain_close(struct conduit *conduit)
{
    close(conduit->socket);
    free(conduit);
}

struct conduit *conduit_plain(int socket)
{
    struct conduit *conduit = malloc(sizeof *conduit);
    if (!conduit) {
        close(socket);
        return NULL;
    }
    *conduit = (struct conduit){socket, plain_read, plain_write, plain_close};
    return conduit;
}
