// A system call outside the list raises SIGSYS. The handler names it once, and makes it fail.
#include <errno.h>
#include <seccomp.h>
#include <signal.h>
#include <ucontext.h>
#include <unistd.h>

#include "base/log.h"
#include "sandbox/parts.h"

#define CALL_LIMIT 512 // all higher numbers share the last slot
#define RAISED_BY_SECCOMP 1
#define KERNEL_MASK_BYTES 8

static const char *names[CALL_LIMIT + 1]; // looked up beforehand, since that allocates
static atomic_bool was_named[CALL_LIMIT + 1];

static void deny(int signal_number, siginfo_t *facts, void *context)
{
    (void)signal_number;
    if (facts->si_code != RAISED_BY_SECCOMP)
        return;
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    unsigned slot = (unsigned)facts->si_syscall;
    if (slot > CALL_LIMIT || facts->si_arch != SCMP_ARCH_X86_64)
        slot = CALL_LIMIT;
    if (!atomic_exchange(&was_named[slot], true))
        log_warn("worker %d was denied the system call %s (number %d, with %#llx, %#llx); if the "
                 "driver needs it, start the server with --no-confine",
                 getpid(), names[slot] ? names[slot] : "without a name", facts->si_syscall,
                 registers[REG_RDI], registers[REG_RSI]);
    registers[REG_RAX] = -ENOSYS;
}

bool denials_catch(void)
{
    for (int number = 0; number < CALL_LIMIT; number++)
        names[number] = seccomp_syscall_resolve_num_arch(SCMP_ARCH_NATIVE, number);
    log_enabled(LOG_WARN); // reads its setting now
    struct sigaction action = {.sa_sigaction = deny, .sa_flags = SA_SIGINFO | SA_NODEFER};
    return sigaction(SIGSYS, &action, NULL) == 0;
}

// The kernel kills a process that is denied a call while it blocks SIGSYS, so no thread may.
__attribute__((visibility("default"))) int sigprocmask(int how, const sigset_t *set, sigset_t *old)
{
    sigset_t allowed;
    if (set && how != SIG_UNBLOCK) {
        allowed = *set;
        sigdelset(&allowed, SIGSYS);
        set = &allowed;
    }
    return (int)syscall(SYS_rt_sigprocmask, how, set, old, KERNEL_MASK_BYTES);
}

__attribute__((visibility("default"))) int pthread_sigmask(int how, const sigset_t *set,
                                                           sigset_t *old)
{
    return sigprocmask(how, set, old) == 0 ? 0 : errno;
}
