#include "manager/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/personality.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/settings.h"
#include "manager/install.h"
#include "manager/roster.h"
#include "wire/greeting.h"

#define WORKER_STACK_BYTES (8 * MIB)
#define QUERY_PERSONALITY 0xffffffffUL

void spawn_prepare(bool for_upstream)
{
    // A worker steers its mappings into a window, which needs the top-down layout. An unlimited
    // stack or the compatible personality would select the bottom-up one.
    struct rlimit limit;
    if (getrlimit(RLIMIT_STACK, &limit) == 0) {
        limit.rlim_cur = smaller(WORKER_STACK_BYTES, limit.rlim_max);
        setrlimit(RLIMIT_STACK, &limit);
    }
    int persona = personality(QUERY_PERSONALITY);
    if (persona >= 0 && persona & ADDR_COMPAT_LAYOUT)
        personality((unsigned long)persona & ~(unsigned long)ADDR_COMPAT_LAYOUT);

    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
    environment_drop_client();
    unsetenv(settings[SETTING_SERVER].name);
    unsetenv(settings[SETTING_STATS].name);
    unsetenv(settings[SETTING_TRACE].name);
    if (!for_upstream) {
        unsetenv(settings[SETTING_TOKEN].name);
        unsetenv(settings[SETTING_TOKEN_FILE].name);
    }
}

// In its own session, a worker is ended by the manager and never by the terminal.
static void set_attributes(posix_spawnattr_t *attributes)
{
    sigset_t signals;
    sigemptyset(&signals);
    posix_spawnattr_setsigmask(attributes, &signals);
    sigfillset(&signals);
    posix_spawnattr_setsigdefault(attributes, &signals);
    posix_spawnattr_setflags(attributes,
                             POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSID);
}

static int set_files(posix_spawn_file_actions_t *files, int socket, int roster)
{
    int error = posix_spawn_file_actions_addopen(files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!error)
        error = posix_spawn_file_actions_addopen(files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    if (!error)
        error = posix_spawn_file_actions_adddup2(files, socket, WORKER_MANAGER_FD);
    if (!error && roster >= 0)
        error = posix_spawn_file_actions_adddup2(files, roster, WORKER_ROSTER_FD);
    return error;
}

pid_t spawn_worker(const char *const *arguments, int roster, int *channel)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
        return -1;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t files;
    posix_spawnattr_init(&attributes);
    posix_spawn_file_actions_init(&files);
    set_attributes(&attributes);
    pid_t pid = -1;
    int error = set_files(&files, pair[1], roster);
    if (!error)
        error = posix_spawn(&pid, arguments[0], &files, &attributes, (char **)arguments, environ);
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    close(pair[1]);
    if (error) {
        close(pair[0]);
        errno = error;
        return -1;
    }
    *channel = pair[0];
    return pid;
}
