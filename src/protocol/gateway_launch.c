#include "protocol/gateway_launch.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "os/socket.h"

#define PRELOAD "LD_PRELOAD="

// This code is in lib/culvert/LIBRARY or in bin/culvert. The caller frees the path.
static char *find_gateway(void)
{
    Dl_info ignored;
    struct link_map *object;
    if (!dladdr1((void *)find_gateway, &ignored, (void **)&object, RTLD_DL_LINKMAP))
        return NULL;
    bool in_library = object->l_name[0];
    char path[PATH_MAX] = "/proc/self/exe";
    // Its name may be relative to a folder that the program has left; its origin never is.
    if (in_library && dlinfo(object, RTLD_DI_ORIGIN, path) == 0)
        snprintf(path + strlen(path), sizeof path - strlen(path), "/%s", basename(object->l_name));
    char *root = realpath(path, NULL);
    if (!root)
        return NULL;
    for (int level = 0; level < (in_library ? 3 : 2) && strchr(root, '/'); level++)
        *strrchr(root, '/') = '\0';
    char *gateway;
    if (asprintf(&gateway, "%s/" GATEWAY_PROGRAM, root) < 0)
        gateway = NULL;
    free(root);
    return gateway;
}

// What was preloaded for the program, such as a profiler, is not meant for the gateway.
static char **environment_without_preloads(void)
{
    size_t count = 0;
    while (environ && environ[count])
        count++;
    char **kept = calloc(count + 1, sizeof *kept);
    for (size_t i = 0, used = 0; kept && i < count && environ[i]; i++)
        if (strncmp(environ[i], PRELOAD, strlen(PRELOAD)) != 0)
            kept[used++] = environ[i];
    return kept;
}

// In a session of its own, it gets no signal from the terminal. Returns an errno.
static int spawn(const char *program, const char *address, int channel, pid_t *pid)
{
    const char *arguments[] = {program, "client-side", address, "--detach", NULL};
    char **environment = environment_without_preloads();
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t files;
    sigset_t signals;
    posix_spawnattr_init(&attributes);
    posix_spawn_file_actions_init(&files);
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(&attributes, &signals);
    sigfillset(&signals);
    posix_spawnattr_setsigdefault(&attributes, &signals);
    posix_spawnattr_setflags(&attributes,
                             POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSID);
    int error =
        environment ? posix_spawn_file_actions_adddup2(&files, channel, WORKER_MANAGER_FD) : ENOMEM;
    if (!error)
        error = posix_spawn(pid, program, &files, &attributes, (char **)arguments, environment);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    free(environment);
    return error;
}

// Returns a socket that holds the hello and `client`, or -1. The hello fits in its buffer.
static int fill_channel(const struct hello *hello, int client)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return -1;
    // glibc 2.28 would close, on exec, a descriptor that already has the right number.
    int channel = socket_send(ends[0], hello, sizeof *hello, client)
                      ? fcntl(ends[1], F_DUPFD_CLOEXEC, WORKER_MANAGER_FD + 1)
                      : -1;
    close(ends[0]);
    close(ends[1]);
    return channel;
}

static bool start(const char *program, const char *address, const struct hello *hello, int client,
                  struct problem *problem)
{
    pid_t pid = 0;
    int channel = fill_channel(hello, client);
    int error = channel < 0 ? errno : spawn(program, address, channel, &pid);
    if (channel >= 0)
        close(channel);
    if (error)
        return problem_set(problem, "cannot start %.300s: %s; %s", program, strerror(error),
                           error == ENOENT ? "keep culvert's lib and libexec side by side"
                                           : "check its permissions, `ulimit -u` and `ulimit -n`");
    // It forks and exits at once. If the program ignores SIGCHLD or collects it first, this fails.
    int status = 0;
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR)
        ;
    return status == 0 ||
           problem_set(problem, "%.300s ended as it started; install OpenSSL 3 and LZ4", program);
}

int launch_gateway(const char *address, const struct hello *hello, struct problem *problem)
{
    int ends[2] = {-1, -1};
    char *program = find_gateway();
    if (!program) {
        problem_set(problem, "cannot find culvert's files: %s; install it again", strerror(errno));
    } else if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) {
        problem_set(problem, "cannot make a socket: %s; raise `ulimit -n`", strerror(errno));
    } else {
        if (!start(program, address, hello, ends[1], problem)) {
            close(ends[0]);
            ends[0] = -1;
        }
        close(ends[1]);
    }
    free(program);
    return ends[0];
}
