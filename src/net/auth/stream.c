#include "net/auth/stream.h"

#include <errno.h>
#include <openssl/sha.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "net/auth/hex.h"
#include "net/auth/network.h"
#include "os/socket.h"

#define JOIN_PREFIX "culvert-session-"

struct verdict verdict_refusing(enum outcome outcome, const char *refusal)
{
    struct verdict verdict = {.preamble = STREAM_PREAMBLE, .outcome = outcome};
    memcpy(verdict.refusal, refusal, strnlen(refusal, sizeof verdict.refusal - 1));
    return verdict;
}

void stream_refuse(int socket, enum outcome outcome, const char *format, ...)
{
    struct verdict verdict = verdict_refusing(outcome, "");
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(verdict.refusal, sizeof verdict.refusal, format, arguments);
    va_end(arguments);
    send(socket, &verdict, sizeof verdict, MSG_DONTWAIT | MSG_NOSIGNAL);
    // Closing with bytes unread would reset the connection, which can overtake the refusal.
    char unread[PAGE_BYTES];
    recv(socket, unread, sizeof unread, MSG_DONTWAIT);
}

static socklen_t join_name(const uint8_t session[SESSION_ID_BYTES], struct sockaddr_un *name)
{
    uint8_t hash[DIGEST_BYTES] = {0};
    SHA256(session, SESSION_ID_BYTES, hash);
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    hex_write(hash, SESSION_ID_BYTES, stpcpy(name->sun_path + 1, JOIN_PREFIX));
    return offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name->sun_path + 1);
}

int join_socket_open(const uint8_t session[SESSION_ID_BYTES])
{
    struct sockaddr_un name;
    socklen_t size = join_name(session, &name);
    int join_socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (join_socket >= 0 &&
        (bind(join_socket, (struct sockaddr *)&name, size) || listen(join_socket, SOMAXCONN))) {
        close(join_socket);
        return -1;
    }
    return join_socket;
}

int join_socket_accept(int join_socket)
{
    int caller = accept4(join_socket, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    struct ucred server = {.uid = UNKNOWN_USER}; // a listening socket has those of its maker
    getsockopt(join_socket, SOL_SOCKET, SO_PEERCRED, &server, &(socklen_t){sizeof server});
    if (caller >= 0 && peer_of(caller).user != server.uid) {
        close(caller);
        errno = EACCES;
        return -1;
    }
    return caller;
}

int join_socket_pass(const struct preface *preface, int connection)
{
    struct sockaddr_un name;
    socklen_t size = join_name(preface->session, &name);
    int join_socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (join_socket < 0)
        return errno;
    int error = connect(join_socket, (struct sockaddr *)&name, size) == 0 ? 0 : errno;
    if (!error && peer_of(join_socket).user != geteuid())
        error = ECONNREFUSED;
    if (!error && !socket_send(join_socket, preface, sizeof *preface, connection))
        error = errno;
    close(join_socket);
    return error;
}
