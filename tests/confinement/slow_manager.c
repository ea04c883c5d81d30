// Preloaded into a server, this holds the manager up each time that it has handed a worker
// something, so that a client runs before the manager's next step.
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define PAUSE_US 300000

__attribute__((visibility("default"))) ssize_t sendmsg(int socket, const struct msghdr *message,
                                                       int flags)
{
    __typeof__(sendmsg) *next = dlsym(RTLD_NEXT, "sendmsg");
    ssize_t sent = next(socket, message, flags);
    if (sent > 0 && message->msg_controllen &&
        strcmp(program_invocation_short_name, "culvert") == 0)
        usleep(PAUSE_US);
    return sent;
}
