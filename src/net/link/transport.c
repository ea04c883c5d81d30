#include "net/link/transport.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

static ssize_t after_error(void)
{
    return errno == EAGAIN || errno == EINTR ? 0 : -1;
}

static ssize_t plain_read(struct transport *transport, void *bytes, size_t size)
{
    if (!size)
        return 0;
    ssize_t moved = recv(transport->socket, bytes, size, MSG_DONTWAIT);
    if (moved < 0)
        return after_error();
    return moved ? moved : -1;
}

static ssize_t plain_write(struct transport *transport, const void *bytes, size_t size)
{
    ssize_t moved = send(transport->socket, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    return moved < 0 ? after_error() : moved;
}

static void plain_close(struct transport *transport)
{
    close(transport->socket);
    free(transport);
}

struct transport *transport_plain(int socket)
{
    struct transport *transport = malloc(sizeof *transport);
    if (!transport) {
        close(socket);
        return NULL;
    }
    *transport = (struct transport){socket, plain_read, plain_write, plain_close};
    return transport;
}
