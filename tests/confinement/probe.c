// A driver whose cuInit follows a test's plan, a "VERB OBJECT" to a line, and reports each errno.
// The plan and the report are files in the folder CULVERT_TEST_PROBE. All else is the simulator's.
#include <cuda.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/numbers.h"

#define EXPORTED __attribute__((visibility("default")))

static int plan = -1;
static int report = -1;

// A worker loads its driver before it is confined.
__attribute__((constructor)) static void open_files(void)
{
    const char *path = getenv("CULVERT_TEST_PROBE");
    int folder = path ? open(path, O_PATH) : -1;
    plan = openat(folder, "plan", O_RDONLY);
    report = openat(folder, "report", O_WRONLY | O_APPEND);
    close(folder);
}

// A gateway closes all descriptors as it starts, and calls this next.
EXPORTED sighandler_t signal(int number, sighandler_t handler)
{
    if (number == SIGXFSZ)
        open_files();
    return ((__typeof__(signal) *)dlsym(RTLD_NEXT, "signal"))(number, handler);
}

static int number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

static long closed(long file)
{
    return file < 0 ? -1 : close((int)file);
}

static long reach(int family, int type, const void *address, size_t size, bool binds)
{
    int end = socket(family, type, 0);
    if (end < 0)
        return -1;
    return binds ? bind(end, address, size) || listen(end, 1) : connect(end, address, size);
}

static long reach_unix(const char *name, int type, bool binds)
{
    struct sockaddr_un address = {AF_UNIX, ""};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", name);
    if (*name == '@')
        address.sun_path[0] = '\0';
    return reach(AF_UNIX, type, &address, sizeof(sa_family_t) + strlen(name), binds);
}

static long reach_loopback(const char *port, int type)
{
    struct sockaddr_in address = {AF_INET, htons(number(port)), {htonl(INADDR_LOOPBACK)}, {0}};
    return reach(AF_INET, type, &address, sizeof address, false);
}

static long make_process(void)
{
    long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    if (child == 0)
        syscall(SYS_exit_group, 0);
    return child < 0 ? -1 : waitpid((pid_t)child, NULL, 0) < 0;
}

// An empty range would succeed unchecked; a bad address shows that the process could be reached.
static long peek(pid_t process)
{
    char byte;
    struct iovec here = {&byte, 1};
    struct iovec there = {NULL, 1};
    return syscall(SYS_process_vm_readv, process, &here, 1, &there, 1, 0) < 0 && errno != EFAULT;
}

// What the real driver does when it checkpoints its own process.
static long use_own_entries(void)
{
    char path[64];
    int ends[2];
    struct stat facts;
    if (pipe(ends) != 0)
        return -1;
    for (int end = 0; end < 2; end++) {
        snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), ends[end]);
        if (closed(open(path, end ? O_WRONLY : O_RDONLY)))
            return -1;
    }
    snprintf(path, sizeof path, "/proc/self/task/%d/comm", gettid());
    return closed(open(path, O_WRONLY | O_CREAT | O_TRUNC, 0666)) ||
           closed(open("/proc/self/task", O_RDONLY)) || closed(open("/proc/self/maps", O_RDONLY)) ||
           stat("/proc/self/ns/pid", &facts) || readlink("/proc/self/exe", path, sizeof path) < 0;
}

static long fill_cache(const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/0", getenv("CUDA_CACHE_PATH"));
    if (mkdir(path, 0700) != 0 && errno != EEXIST)
        return -1;
    snprintf(path, sizeof path, "%s/0/%s", getenv("CUDA_CACHE_PATH"), name);
    return closed(open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600));
}

static long read_terminal(void)
{
    errno = EBADF;
    return (fcntl(STDERR_FILENO, F_GETFL) & O_ACCMODE) == O_WRONLY;
}

// Non-zero with errno set on failure.
static long attempt(const char *verb, const char *object)
{
#define ON(name, action)                                                                           \
    if (strcmp(verb, name) == 0)                                                                   \
    return action
    ON("read", closed(open(object, O_RDONLY)));
    ON("write", closed(open(object, O_WRONLY | O_CREAT, 0600)));
    ON("remove", unlink(object));
    ON("truncate", truncate(object, 0));
    ON("chmod", chmod(object, 0666));
    ON("load", (errno = EACCES, !dlopen(object, RTLD_LAZY)));
    ON("cache", fill_cache(object));
    ON("share", closed(shm_open(object, O_RDWR | O_CREAT, 0600)));
    ON("join", closed(shm_open(object, O_RDWR, 0)));
    ON("introspect", use_own_entries());
    ON("connect", reach_unix(object, SOCK_STREAM, false));
    ON("datagram", reach_unix(object, SOCK_DGRAM, false));
    ON("listen", reach_unix(object, SOCK_SEQPACKET, true));
    ON("tcp", reach_loopback(object, SOCK_STREAM));
    ON("udp", reach_loopback(object, SOCK_DGRAM));
    ON("signal", kill(number(object), 0));
    ON("signal-by-file", fcntl(plan, F_SETOWN, number(object)));
    ON("limit", prlimit(number(object), RLIMIT_CORE, NULL, &(struct rlimit){0}));
    ON("peek", peek(number(object)));
    // Allowed, these fail harmlessly, with an errno that counts as success here.
    ON("trace", syscall(SYS_ptrace, PTRACE_CONT, number(object), 0, 0) < 0 && errno != ESRCH);
    ON("execute", syscall(SYS_execve, "", NULL, NULL) < 0 && errno != ENOENT);
    ON("unshare", unshare(0));
    ON("fork", make_process());
    ON("terminal-input", read_terminal());
    ON("terminal-control", ioctl(STDERR_FILENO, TIOCGWINSZ, &(struct winsize){0}));
    ON("variable", (errno = ENOENT, !getenv(object)));
    abort();
}

static void follow_plan(void)
{
    char text[8192] = "";
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before); // a denial must not kill such a thread
    char *rest = pread(plan, text, sizeof text - 1, 0) > 0 ? text : NULL;
    for (char *object; (object = strsep(&rest, "\n"));) {
        const char *verb = strsep(&object, " ");
        int error = attempt(verb, object ? object : "") ? errno : 0;
        dprintf(report, "%d\n", error);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Preloaded into a server, it acts in each gateway, which calls this once it serves its client.
EXPORTED int eventfd(unsigned count, int flags)
{
    static bool has_acted;
    if (strcmp(program_invocation_short_name, "culvert-gateway") == 0 && !has_acted) {
        has_acted = true;
        follow_plan();
    }
    return (int)syscall(SYS_eventfd2, count, flags);
}

EXPORTED CUresult cuInit(unsigned Flags)
{
    if (!getenv("CULVERT_TEST_IN_GATEWAY"))
        follow_plan();
    return ((__typeof__(cuInit) *)dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuInit"))(Flags);
}

// The simulator lacks these, which the calls that name a path come down to.
EXPORTED CUresult cuLinkCreate(unsigned numOptions, CUjit_option *options, void **optionValues,
                               CUlinkState *stateOut)
{
    *stateOut = (CUlinkState)&plan;
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuLinkAddData(CUlinkState state, CUjitInputType type, void *data, size_t size,
                                const char *name, unsigned numOptions, CUjit_option *options,
                                void **optionValues)
{
    dprintf(report, "%.*s", (int)size, (char *)data);
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuLogsDumpToMemory(CUlogIterator *iterator, char *buffer, size_t *size,
                                     unsigned flags)
{
    *size = (size_t)snprintf(buffer, *size, "the driver's log");
    return CUDA_SUCCESS;
}

EXPORTED CUresult cuGraphDebugDotPrint(CUgraph hGraph, const char *path, unsigned flags)
{
    FILE *file = fopen(path, "w");
    return file && fputs("digraph {}", file) >= 0 && fclose(file) == 0
               ? CUDA_SUCCESS
               : CUDA_ERROR_OPERATING_SYSTEM;
}
