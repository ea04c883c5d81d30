#include "cli/common/private_server.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "os/process.h"
#include "server/manager.h"

#define SOCKET_NAME "/socket"
#define FOLDER_BYTES (sizeof((struct sockaddr_un *)0)->sun_path - sizeof SOCKET_NAME + 1)

static bool make_folder(char folder[FOLDER_BYTES])
{
    const char *parents[] = {getenv("TMPDIR"), getenv("XDG_RUNTIME_DIR"), "/tmp", "/dev/shm"};
    for (size_t i = 0; i < COUNT_OF(parents); i++)
        if (parents[i] && parents[i][0] == '/' &&
            snprintf(folder, FOLDER_BYTES, "%s/culvert-XXXXXX", parents[i]) < (int)FOLDER_BYTES &&
            mkdtemp(folder))
            return true;
    log_error("cannot make a folder for the private server: %s; set TMPDIR to a short path that "
              "you can write to",
              strerror(errno));
    return false;
}

// The program sends its own with its hello. Left here, CUDA_VISIBLE_DEVICES would apply twice.
static void drop_forwarded_variables(void)
{
    for (size_t i = 0; environ[i];) {
        char name[64];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(environ[i], "="), environ[i]);
        if (variable_is_forwarded(environ[i]) && unsetenv(name) == 0)
            i = 0;
        else
            i++;
    }
}

static _Noreturn void be_server(struct manager_options *options, const char *folder)
{
    prctl(PR_SET_NAME, "culvert-server");
    int *entrance = &options->listeners[0].socket;
    if (*entrance <= STDERR_FILENO) { // the program was started with a standard file closed
        int standard = *entrance;
        *entrance = fcntl(standard, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(standard);
    }
    descriptors_tidy(*entrance);
    descriptor_silence(STDIN_FILENO);
    descriptor_silence(STDOUT_FILENO);
    drop_forwarded_variables();
    bool served = manager_run(options);
    rmdir(folder);
    _exit(served ? EXIT_SUCCESS : EXIT_FAILURE);
}

// Forks twice, so that the program finds no child that it did not start. Returns an errno.
static int detach_server(struct manager_options *options, const char *folder)
{
    struct sigaction inherited;
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &inherited);
    pid_t middle = fork();
    if (middle == 0) {
        setsid(); // out of reach of Ctrl-C, after which the program's handlers may still need it
        manager_hold_signals(false);
        pid_t server = fork();
        if (server == 0)
            be_server(options, folder);
        _exit(server < 0 ? errno : 0);
    }
    int error = errno;
    int status;
    if (middle > 0 && waitpid(middle, &status, 0) == middle)
        error = WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
    sigaction(SIGCHLD, &inherited, NULL);
    return error;
}

static bool start_in(const char *folder, const struct backend *backend, struct sockaddr_un *place)
{
    struct manager_options options = {.listener_count = 1,
                                      .backend = *backend,
                                      .private_to = getpid(),
                                      .terms.grace_ns = DEFAULT_GRACE_NS};
    *place = (struct sockaddr_un){.sun_family = AF_UNIX};
    snprintf(place->sun_path, sizeof place->sun_path, "%s" SOCKET_NAME, folder);
    struct address address = {.scheme = SCHEME_UNIX, .place = *place};
    address_spell(&address);
    if (!listener_open(&options.listeners[0], &address, S_IRUSR | S_IWUSR, false))
        return false;
    int error = detach_server(&options, folder);
    if (error) {
        log_error("cannot start the private server: %s; check `ulimit -u` and free memory",
                  strerror(error));
        listener_close(&options.listeners[0]);
        return false;
    }
    close(options.listeners[0].socket);
    return true;
}

bool private_server_start(const struct backend *backend, struct sockaddr_un *place)
{
    char folder[FOLDER_BYTES];
    if (!make_folder(folder))
        return false;
    if (start_in(folder, backend, place))
        return true;
    rmdir(folder);
    return false;
}
