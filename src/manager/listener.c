#include "manager/listener.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "wire/socket.h"

#define CANNOT_LISTEN "cannot listen on unix:%s: "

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
    int probe = socket_connect(place);
    if (probe >= 0 || errno == EAGAIN) {
        if (probe >= 0)
            close(probe);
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

static bool bind_for_owner(int socket, const struct sockaddr_un *place)
{
    mode_t mask = umask(S_IXUSR | S_IRWXG | S_IRWXO);
    int status = bind(socket, (const struct sockaddr *)place, sizeof *place);
    umask(mask);
    return status == 0;
}

bool listener_open(struct listener *listener, const struct sockaddr_un *place)
{
    if (!remove_if_stale(place))
        return false;
    struct stat facts;
    int entrance = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (entrance < 0 || !bind_for_owner(entrance, place) || listen(entrance, SOMAXCONN) != 0 ||
        lstat(place->sun_path, &facts) != 0) {
        log_error(CANNOT_LISTEN "%s; %s", place->sun_path, strerror(errno),
                  errno == ENOENT ? "create its folder first"
                                  : "choose a path in a folder that you can write to");
        if (entrance >= 0)
            close(entrance);
        return false;
    }
    *listener = (struct listener){entrance, *place, facts.st_ino};
    return true;
}

void listener_close(struct listener *listener)
{
    struct stat facts;
    if (lstat(listener->place.sun_path, &facts) == 0 && facts.st_ino == listener->inode)
        unlink(listener->place.sun_path);
    close(listener->socket);
}
