// The system calls that a worker may make, as a seccomp filter.
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/numbers.h"
#include "sandbox/parts.h"

#define CALL SCMP_SYS
#define INT_BITS 0xffffffffU // the kernel ignores the rest of an int's register
#define SOCKET_TYPE_BITS 0xf
#define IOCTL_TYPE_BITS 0xff00
#define BEYOND_UVM_BITS 0xf800 // nvidia-uvm numbers its requests from 0 to 2047
#define NAMESPACES                                                                                 \
    (CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER | CLONE_NEWPID |  \
     CLONE_NEWNET)
#define FIRST_PRIORITY 255

// clang-format off
static const int allowed[] = {
    // Memory
    CALL(brk), CALL(mmap), CALL(munmap), CALL(mprotect), CALL(mremap), CALL(madvise), CALL(msync),
    CALL(mincore), CALL(mlock), CALL(mlock2), CALL(munlock), CALL(membarrier), CALL(memfd_create),
    CALL(mbind), CALL(get_mempolicy), CALL(set_mempolicy),
    // Descriptors
    CALL(read), CALL(readv), CALL(pread64), CALL(preadv), CALL(write), CALL(writev), CALL(pwrite64),
    CALL(pwritev), CALL(lseek), CALL(close), CALL(close_range), CALL(dup), CALL(dup2), CALL(dup3),
    CALL(fstat), CALL(fstatfs), CALL(ftruncate), CALL(fallocate), CALL(fadvise64), CALL(fsync),
    CALL(fdatasync), CALL(flock), CALL(getdents64), CALL(pipe), CALL(pipe2), CALL(eventfd),
    CALL(eventfd2),
    // Paths, which Landlock and the user's permissions judge
    CALL(open), CALL(openat), CALL(creat), CALL(stat), CALL(lstat), CALL(newfstatat), CALL(statx),
    CALL(statfs), CALL(access), CALL(faccessat), CALL(faccessat2), CALL(readlink), CALL(readlinkat),
    CALL(getcwd), CALL(mkdir), CALL(mkdirat), CALL(rmdir), CALL(unlink), CALL(unlinkat),
    CALL(rename), CALL(renameat), CALL(renameat2), CALL(umask),
    // Sockets: the client's, and the one on which the driver listens
    CALL(bind), CALL(listen), CALL(accept), CALL(accept4), CALL(sendmsg), CALL(sendto),
    CALL(recvmsg), CALL(recvfrom), CALL(shutdown), CALL(getsockopt), CALL(setsockopt),
    CALL(getsockname), CALL(getpeername),
    // Waiting
    CALL(futex), CALL(poll), CALL(ppoll), CALL(select), CALL(pselect6), CALL(epoll_create),
    CALL(epoll_create1), CALL(epoll_ctl), CALL(epoll_wait), CALL(epoll_pwait), CALL(nanosleep),
    CALL(clock_nanosleep), CALL(pause), CALL(sched_yield), CALL(restart_syscall),
    // Time
    CALL(clock_gettime), CALL(clock_getres), CALL(gettimeofday), CALL(time), CALL(times),
    CALL(timerfd_create), CALL(timerfd_settime), CALL(timerfd_gettime), CALL(timer_create),
    CALL(timer_settime), CALL(timer_gettime), CALL(timer_delete),
    // Its own threads and signals
    CALL(exit), CALL(exit_group), CALL(set_robust_list), CALL(set_tid_address), CALL(rseq),
    CALL(rt_sigaction), CALL(rt_sigprocmask), CALL(rt_sigreturn), CALL(rt_sigtimedwait),
    CALL(rt_sigsuspend), CALL(rt_sigpending), CALL(sigaltstack),
    // Facts
    CALL(getpid), CALL(gettid), CALL(getppid), CALL(getuid), CALL(geteuid), CALL(getgid),
    CALL(getegid), CALL(getresuid), CALL(getresgid), CALL(getgroups), CALL(capget), CALL(getrlimit),
    CALL(getrusage), CALL(getpriority), CALL(getcpu), CALL(getrandom), CALL(uname), CALL(sysinfo),
    CALL(sched_getaffinity), CALL(sched_getattr), CALL(sched_getparam), CALL(sched_getscheduler),
    CALL(sched_get_priority_min), CALL(sched_get_priority_max),
};

// Expected, so they fail with no line in the log.
static const struct {
    int call;
    int error;
} refused[] = {
    // cuInit looks for an MPS daemon, and goes on without. A filter cannot read the address.
    {CALL(connect), ENOENT},
    // Nor can it read these flags. libc falls back to clone.
    {CALL(clone3), ENOSYS},
    // The driver tries to mend /dev, and goes on as it does for any ordinary user.
    {CALL(symlink), EPERM}, {CALL(mknod), EPERM}, {CALL(mknodat), EPERM}, {CALL(chmod), EPERM},
    {CALL(chown), EPERM},
};

// Not F_SETOWN, which aims signals at another process, nor leases, which stall one.
static const int file_controls[] = {
    F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_GETLK, F_SETLK, F_SETLKW,
    F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_ADD_SEALS, F_GET_SEALS, F_GETPIPE_SZ, F_SETPIPE_SZ,
};

static const int process_controls[] = {
    PR_SET_NAME, PR_GET_NAME, PR_GET_DUMPABLE, PR_GET_SECCOMP, PR_GET_NO_NEW_PRIVS, PR_CAPBSET_READ,
    PR_SET_TIMERSLACK, PR_GET_TIMERSLACK, PR_SET_VMA,
};
// clang-format on

// Of the GPU, NVSwitch, NVLink, WSL's GPU and dma-buf. None of a terminal or a file system.
static const int ioctl_types[] = {'F', 'd', 'N', 'G', 'b'};
static const int ioctl_requests[] = {FIONREAD, FIONBIO, FIOCLEX, TCGETS};
static const int socket_types[] = {SOCK_STREAM, SOCK_SEQPACKET}; // a datagram needs no connect
static const int signalling[] = {CALL(kill), CALL(tgkill), CALL(rt_sigqueueinfo),
                                 CALL(rt_tgsigqueueinfo)};
static const int scheduling[] = {CALL(sched_setaffinity), CALL(sched_setattr), CALL(sched_setparam),
                                 CALL(sched_setscheduler)};

struct filter {
    scmp_filter_ctx context;
    int error; // the first, negated
};

typedef struct scmp_arg_cmp condition;

static condition bits_are(unsigned argument, uint64_t mask, uint64_t value)
{
    return (condition){argument, SCMP_CMP_MASKED_EQ, mask, value};
}

static condition is(unsigned argument, int value)
{
    return bits_are(argument, INT_BITS, (unsigned)value);
}

static void add(struct filter *filter, uint32_t action, int call, unsigned count,
                const condition *conditions)
{
    if (!filter->error)
        filter->error = seccomp_rule_add_array(filter->context, action, call, count, conditions);
}

static void allow_if(struct filter *filter, int call, condition only)
{
    add(filter, SCMP_ACT_ALLOW, call, 1, &only);
}

static void add_descriptor_rules(struct filter *filter)
{
    for (size_t i = 0; i < COUNT_OF(ioctl_types); i++)
        allow_if(filter, CALL(ioctl), bits_are(1, IOCTL_TYPE_BITS, (unsigned)ioctl_types[i] << 8));
    allow_if(filter, CALL(ioctl), bits_are(1, BEYOND_UVM_BITS, 0));
    allow_if(filter, CALL(utimensat), (condition){1, SCMP_CMP_EQ, 0, 0}); // of an open file
    for (size_t i = 0; i < COUNT_OF(ioctl_requests); i++)
        allow_if(filter, CALL(ioctl), is(1, ioctl_requests[i]));
    for (size_t i = 0; i < COUNT_OF(file_controls); i++)
        allow_if(filter, CALL(fcntl), is(1, file_controls[i]));
    for (size_t i = 0; i < COUNT_OF(socket_types); i++) {
        condition local[] = {is(0, AF_UNIX), bits_are(1, SOCKET_TYPE_BITS, socket_types[i])};
        add(filter, SCMP_ACT_ALLOW, CALL(socket), COUNT_OF(local), local);
        add(filter, SCMP_ACT_ALLOW, CALL(socketpair), COUNT_OF(local), local);
    }
}

static void add_process_rules(struct filter *filter, bool has_own_user)
{
    allow_if(filter, CALL(clone), bits_are(0, CLONE_THREAD | NAMESPACES, CLONE_THREAD));
    // libc blocks SIGSYS while it makes a process.
    condition no_thread = bits_are(0, CLONE_THREAD, 0);
    add(filter, SCMP_ACT_ERRNO(EPERM), CALL(clone), 1, &no_thread);
    for (size_t i = 0; i < COUNT_OF(signalling); i++)
        allow_if(filter, signalling[i], is(0, getpid()));
    for (size_t i = 0; i < COUNT_OF(process_controls); i++)
        allow_if(filter, CALL(prctl), is(0, process_controls[i]));
    allow_if(filter, CALL(prlimit64), is(0, 0));
    allow_if(filter, CALL(move_pages), is(0, 0));
    condition own_priority[] = {is(0, PRIO_PROCESS), is(1, 0)};
    add(filter, SCMP_ACT_ALLOW, CALL(setpriority), COUNT_OF(own_priority), own_priority);

    // A thread's id looks like another process's. Under a shared user, such hints do nothing.
    condition caller = {0, SCMP_CMP_EQ, 0, 0};
    condition other = {0, SCMP_CMP_NE, 0, 0};
    for (size_t i = 0; i < COUNT_OF(scheduling); i++) {
        add(filter, SCMP_ACT_ALLOW, scheduling[i], !has_own_user, &caller);
        if (!has_own_user)
            add(filter, SCMP_ACT_ERRNO(0), scheduling[i], 1, &other);
    }
}

bool system_calls_restrict(bool has_own_user)
{
    struct filter filter = {.context = seccomp_init(SCMP_ACT_TRAP)};
    errno = ENOSYS;
    if (!filter.context)
        return false;
    seccomp_attr_set(filter.context, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_TRAP);
    seccomp_attr_set(filter.context, SCMP_FLTATR_API_SYSRAWRC, true);
    // Before Linux 5.16, a filter would otherwise slow the process with speculation barriers.
    seccomp_attr_set(filter.context, SCMP_FLTATR_CTL_SSB, true);
    // Since Linux 5.11, a call that is allowed whatever its arguments skips the filter.
    seccomp_syscall_priority(filter.context, CALL(ioctl), FIRST_PRIORITY);
    seccomp_syscall_priority(filter.context, CALL(futex), FIRST_PRIORITY - 1);
    for (size_t i = 0; i < COUNT_OF(allowed); i++)
        add(&filter, SCMP_ACT_ALLOW, allowed[i], 0, NULL);
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        add(&filter, SCMP_ACT_ERRNO(refused[i].error), refused[i].call, 0, NULL);
    add_descriptor_rules(&filter);
    add_process_rules(&filter, has_own_user);
    int error = filter.error ? filter.error : seccomp_load(filter.context);
    seccomp_release(filter.context);
    errno = -error;
    return !error;
}
