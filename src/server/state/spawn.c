#include "server/state/spawn.h"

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
#include "protocol/account.h"
#include "protocol/greeting.h"
#include "protocol/install.h"
#include "protocol/roster.h"

#define WORKER_STACK_BYTES (8 * MIB)
#define QUERY_PERSONALITY 0xffffffffUL

void spawn_prepare(bool for_upstream)
{
    // A worker steers its mappings into a window, which needs the top-down layout. An unlimited
    // stack or the compatible personality would select the bottom-up one.
    struct rlimit limit;
    if (getrlimit(RLIMIT_STACK, &limit) == 0) {
        limit.rlim_cur = min_u64(WORKER_STACK_BYTES, limit.rlim_max);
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
    unsetenv(settings[SETTING_MEMORY].name);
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
    sigdelset(&signals, SIGPIPE); // its log has no reader between two managers
    posix_spawnattr_setsigdefault(attributes, &signals);
    posix_spawnattr_setflags(attributes,
                             POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETSID);
}

// Each goes by way of a number above all the others, so that no move overwrites one still to come.
static int set_files(posix_spawn_file_actions_t *files, int socket,
                     const struct inheritance *inheritance)
{
    const int from[] = {socket,
                        inheritance->roster,
                        inheritance->account,
                        inheritance->ledger,
                        inheritance->doorbell,
                        inheritance->log};
    const int to[] = {WORKER_MANAGER_FD, WORKER_ROSTER_FD,   WORKER_ACCOUNT_FD,
                      WORKER_LEDGER_FD,  WORKER_DOORBELL_FD, STDERR_FILENO};
    int above = WORKER_DOORBELL_FD + 1;
    for (size_t i = 0; i < COUNT_OF(from); i++)
        above = from[i] >= above ? from[i] + 1 : above;
    int error = posix_spawn_file_actions_addopen(files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!error)
        error = posix_spawn_file_actions_addopen(files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    for (int i = 0; !error && i < (int)COUNT_OF(from); i++)
        if (from[i] >= 0)
            error = posix_spawn_file_actions_adddup2(files, from[i], above + i);
    for (int i = 0; !error && i < (int)COUNT_OF(from); i++)
        if (from[i] >= 0 && !(error = posix_spawn_file_actions_adddup2(files, above + i, to[i])))
            error = posix_spawn_file_actions_addclose(files, above + i);
    return error == EBADF ? EMFILE : error;
}

// In one block for free().
static char **environment_with(const char *devices)
{
    static const char prefix[] = "CUDA_VISIBLE_DEVICES=";
    size_t count = 0;
    while (environ[count])
        count++;
    char **variables = malloc((count + 2) * sizeof *variables + sizeof prefix + strlen(devices));
    if (!variables)
        return NULL;
    size_t kept = 0;
    if (*devices) {
        variables[kept++] = (char *)(variables + count + 2);
        stpcpy(stpcpy(variables[0], prefix), devices);
    }
    for (size_t i = 0; i < count; i++)
        if (!*devices || strncmp(environ[i], prefix, strlen(prefix)) != 0)
            variables[kept++] = environ[i];
    variables[kept] = NULL;
    return variables;
}

pid_t spawn_worker(const char *const *arguments, const struct inheritance *inheritance,
                   int *channel)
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
    char **variables = environment_with(inheritance->devices ? inheritance->devices : "");
    int error = variables ? set_files(&files, pair[1], inheritance) : ENOMEM;
    if (!error)
        error = posix_spawn(&pid, arguments[0], &files, &attributes, (char **)arguments, variables);
    free(variables);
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
