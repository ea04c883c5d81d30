#include "os/thread.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "os/cgroup.h"

#define SHORT_SLICE_NS (300 * NS_PER_US)

// The kernel's struct sched_attr, which libc lacks before 2.41.
struct scheduling {
    uint32_t size;
    uint32_t policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_ns;
    uint64_t deadline_ns;
    uint64_t period_ns;
};

bool thread_start(const char *name, void *(*run)(void *argument), void *argument)
{
    // Faults stay deliverable, so the program's handlers see those of its own callbacks.
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGFPE);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started) {
        pthread_setname_np(thread, name);
        pthread_detach(thread);
    }
    return started;
}

bool thread_avoid_core(int core)
{
    static _Thread_local int avoided = NO_CORE;
    if (core < NO_CORE || core >= CPU_SETSIZE || (core == avoided && core != sched_getcpu()))
        return core == avoided;
    cpu_set_t cores;
    if (sched_getaffinity(getpid(), sizeof cores, &cores) != 0)
        return false;
    if (core != NO_CORE)
        CPU_CLR(core, &cores);
    bool done = CPU_COUNT(&cores) && sched_setaffinity(0, sizeof cores, &cores) == 0;
    if (done)
        avoided = core;
    return done;
}

void thread_wake_promptly(void)
{
    struct scheduling scheduling = {0};
    if (syscall(SYS_sched_getattr, 0, &scheduling, sizeof scheduling, 0) != 0 ||
        scheduling.policy != SCHED_OTHER)
        return;
    scheduling.runtime_ns = SHORT_SLICE_NS;
    syscall(SYS_sched_setattr, 0, &scheduling, 0);
}

unsigned usable_cores(void)
{
    cpu_set_t allowed;
    uint64_t cores = CPU_SETSIZE; // the call fails only on a machine with more
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        cores = (uint64_t)CPU_COUNT(&allowed);
    return (unsigned)max_u64(1, min_u64(cores, cgroup_core_quota()));
}
