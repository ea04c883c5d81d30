#include "server/state/listener.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "net/auth/network.h"
#include "os/socket.h"
#include "server/state/run_folder.h"

#define CANNOT_LISTEN "cannot listen on unix:%s: "
#define RELEASE_NS (2 * NS_PER_S)
#define RELEASE_POLL_US 10000

// A manager that is killed while it starts a worker leaves its listeners open in that child, until
// the child has run exec. So a taken address gets a moment to come free. Keeps errno.
static bool wait_for_release(int64_t since)
{
    int error = errno;
    bool waits = clock_ns() - since < RELEASE_NS;
    if (waits)
        usleep(RELEASE_POLL_US);
    errno = error;
    return waits;
}

static bool owner_lives(int probe)
{
    struct ucred owner;
    char line[PROCESS_LINE_BYTES];
    return getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof owner}) == 0 &&
           process_line(owner.pid, line);
}

// If not, errno says why.
static bool is_listened_on(const struct sockaddr_un *place)
{
    for (int64_t since = clock_ns();;) {
        int probe = socket_connect(place);
        if (probe < 0)
            return errno == EAGAIN;
        bool stays = owner_lives(probe);
        close(probe);
        if (stays || !wait_for_release(since))
            return true;
    }
}

static bool remove_if_stale(const struct sockaddr_un *place)
{
    const char *path = place->sun_path;
    struct stat facts;
    if (lstat(path, &facts) != 0)
        return true; // if something else is wrong, bind will say what
    if (!S_ISSOCK(facts.st_mode)) {
        log_error(CANNOT_LISTEN "it exists and is not a socket; choose another path", path);
        return false;
    }
    if (is_listened_on(place)) {
        log_error(CANNOT_LISTEN "a server is already listening there; use it, stop it or choose "
                                "another path",
                  path);
        return false;
    }
    if (errno != ECONNREFUSED || unlink(path) != 0) {
        log_error(CANNOT_LISTEN "a socket is in the way (%s); remove it or choose another path",
                  path, strerror(errno));
        return false;
    }
    log_info("removed the stale socket %s", path);
    return true;
}

static bool bind_with_mode(int socket, const struct sockaddr_un *place, mode_t mode)
{
    mode_t mask = umask(~mode & ACCESSPERMS);
    int status = bind(socket, (const struct sockaddr *)place, sizeof *place);
    umask(mask);
    return status == 0;
}

static bool open_unix(struct listener *listener, mode_t mode)
{
    const struct sockaddr_un *place = &listener->address.place;
    if (!remove_if_stale(place))
        return false;
    struct stat facts;
    int entrance = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (entrance < 0 || !bind_with_mode(entrance, place, mode) ||
        listen(entrance, SOMAXCONN) != 0 || lstat(place->sun_path, &facts) != 0) {
        log_error(CANNOT_LISTEN "%s; %s", place->sun_path, strerror(errno),
                  errno == ENOENT ? "create its folder first"
                                  : "choose a path in a folder that you can write to");
        if (entrance >= 0)
            close(entrance);
        return false;
    }
    listener->socket = entrance;
    listener->inode = facts.st_ino;
    return true;
}

static int listen_at(const struct endpoint *endpoint, bool both_families)
{
    int entrance = socket(endpoint->name.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (entrance < 0)
        return -1;
    // Sessions outlive a manager, and their connections must not keep the next from the port.
    setsockopt(entrance, SOL_SOCKET, SO_REUSEADDR, &(int){true}, sizeof(int));
    if (endpoint->name.ss_family == AF_INET6)
        setsockopt(entrance, IPPROTO_IPV6, IPV6_V6ONLY, &(int){!both_families}, sizeof(int));
    if (bind(entrance, (const struct sockaddr *)&endpoint->name, endpoint->size) == 0 &&
        listen(entrance, SOMAXCONN) == 0)
        return entrance;
    int error = errno;
    close(entrance);
    errno = error;
    return -1;
}

static bool is_absent(int error)
{
    return error == EAFNOSUPPORT || error == EADDRNOTAVAIL;
}

static bool open_network(struct listener *listener, bool insecure, struct problem *problem)
{
    struct address *address = &listener->address;
    struct endpoint endpoints[ENDPOINT_LIMIT];
    size_t count = endpoints_find(address, endpoints, problem);
    for (size_t i = 0; i < count; i++) {
        if (address->scheme == SCHEME_TCP && !insecure && !endpoint_is_loopback(&endpoints[i]))
            return problem_set(problem, "tcp:// beyond loopback would carry tokens and data in "
                                        "clear; use tls://, or add --insecure");
        int64_t since = clock_ns();
        do
            listener->socket = listen_at(&endpoints[i], !*address->host);
        while (listener->socket < 0 && errno == EADDRINUSE && wait_for_release(since));
        if (listener->socket >= 0) {
            address->port = socket_port(listener->socket);
            address_spell(address);
            return true;
        }
        int error = errno;
        const char *remedy = vsock_remedy(&endpoints[i], error);
        problem_set(problem, "%s; %s", strerror(error),
                    remedy             ? remedy
                    : is_absent(error) ? "use an address that this machine has"
                                       : "choose another port, or 0 for any free one");
        if (!is_absent(error))
            break;
    }
    return false;
}

bool listener_open(struct listener *listener, const struct address *address, mode_t mode,
                   bool insecure)
{
    *listener = (struct listener){.address = *address,
                                  .takes_clear = address->scheme == SCHEME_UNIX ||
                                                 address->scheme == SCHEME_TCP ||
                                                 (address->scheme == SCHEME_VSOCK && insecure)};
    if (address->scheme == SCHEME_UNIX)
        return open_unix(listener, mode);
    struct problem problem;
    if (open_network(listener, insecure, &problem))
        return true;
    log_error("cannot listen on %s: %s", address->text, problem.text);
    return false;
}

void listener_close(struct listener *listener)
{
    struct stat facts;
    const char *path = listener->address.place.sun_path;
    if (*path && lstat(path, &facts) == 0 && facts.st_ino == listener->inode)
        unlink(path);
    close(listener->socket);
}
