#include "os/socket.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CONNECT_TIMEOUT_US 900000

union one_descriptor {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

int socket_connect(const struct sockaddr_un *place)
{
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0)
        return -1;
    // The send timeout also bounds the wait for room in the server's backlog.
    struct timeval limit = {.tv_usec = CONNECT_TIMEOUT_US};
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    while (connect(connection, (const struct sockaddr *)place, sizeof *place) != 0) {
        int cause = errno;
        if (cause == EINTR)
            continue;
        close(connection);
        errno = cause;
        return -1;
    }
    limit.tv_usec = 0;
    setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    return connection;
}

bool socket_send(int socket, const void *bytes, size_t size, int descriptor)
{
    struct iovec rest = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1};
    union one_descriptor control = {.bytes = {0}};
    if (descriptor >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof descriptor);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(control.bytes + CMSG_LEN(0), &descriptor, sizeof descriptor);
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    while (rest.iov_len) {
        ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR)
            continue;
        if (sent < 0)
            return false;
        rest = (struct iovec){(char *)rest.iov_base + sent, rest.iov_len - (size_t)sent};
        message.msg_control = NULL;
        message.msg_controllen = 0;
    }
    return true;
}

// Keeps the first descriptor and closes any others.
static void collect_descriptors(const struct msghdr *message, int *kept)
{
    const struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t at = CMSG_LEN(0); at + sizeof(int) <= header->cmsg_len; at += sizeof(int)) {
        int descriptor;
        memcpy(&descriptor, (const char *)header + at, sizeof descriptor);
        if (kept && *kept < 0)
            *kept = descriptor;
        else
            close(descriptor);
    }
}

bool socket_receive(int socket, void *bytes, size_t size, int *descriptor)
{
    if (descriptor)
        *descriptor = -1;
    for (struct iovec rest = {bytes, size}; rest.iov_len;) {
        union one_descriptor control;
        struct msghdr message = {.msg_iov = &rest,
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        ssize_t got = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
        if (got < 0 && errno == EINTR)
            continue;
        if (got == 0)
            errno = ECONNRESET;
        if (got <= 0)
            return false;
        collect_descriptors(&message, descriptor);
        rest = (struct iovec){(char *)rest.iov_base + got, rest.iov_len - (size_t)got};
    }
    return true;
}

bool socket_peer_is_gone(int socket)
{
    struct pollfd watch = {.fd = socket, .events = POLLRDHUP};
    return poll(&watch, 1, 0) > 0;
}
