// userfaultfd does this unseen by the program. Where it is forbidden, as in most containers, or
// cannot watch the pages, they are made read-only and a handler of SIGSEGV makes writers wait.
#include "client/hostmem/write_barrier.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// The headers of old systems lack these.
#define USER_MODE_ONLY 1
#define WATCH_WRITES 2
#define WRITE_PROTECT _IOWR(UFFDIO, 6, struct write_protection)

struct write_protection {
    struct span pages;
    uint64_t is_on;
};

#define FAULT_IS_WRITE 2 // in the processor's error code
#define NOT_OPENED (-2)

static int faults = NOT_OPENED;
static _Atomic unsigned turn; // odd while pages are read-only

static bool watch(struct span pages)
{
    if (faults == NOT_OPENED) {
        if ((faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC)) < 0)
            faults = (int)syscall(SYS_userfaultfd, O_CLOEXEC | USER_MODE_ONLY);
        ioctl(faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API});
    }
    struct uffdio_register watched = {{pages.start, pages.size}, .mode = WATCH_WRITES};
    return faults >= 0 && ioctl(faults, UFFDIO_REGISTER, &watched) == 0 &&
           ioctl(faults, WRITE_PROTECT, &(struct write_protection){pages, true}) == 0;
}

// Adding zero to a word fails as a write would, but with no signal.
static bool becomes_writable(uintptr_t address)
{
    uint32_t *word = (uint32_t *)round_down(address, sizeof *word);
    for (;; sched_yield()) {
        unsigned seen = turn;
        if (syscall(SYS_futex, &turn, FUTEX_WAKE_OP_PRIVATE, 0, 0, word,
                    FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_LT, 0)) >= 0)
            return true;
        if (seen % 2 == 0 && seen == turn)
            return false;
    }
}

static void handle(const struct sigaction *replaced, int signal, siginfo_t *info, void *context)
{
    int saved_errno = errno;
    bool retries = info->si_code == SEGV_ACCERR &&
                   ((ucontext_t *)context)->uc_mcontext.gregs[REG_ERR] & FAULT_IS_WRITE &&
                   becomes_writable((uintptr_t)info->si_addr);
    errno = saved_errno;
    if (retries)
        return;
    bool is_default = replaced->sa_handler == SIG_DFL || replaced->sa_handler == SIG_IGN;
    if (is_default || replaced->sa_flags & SA_RESETHAND)
        sigaction(signal, is_default ? replaced : &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    if (!is_default)
        replaced->sa_sigaction(signal, info, context);
    else if (info->si_code <= SI_USER) // a fault comes again by itself
        raise(signal);
}

// A handler stays, since a fault's signal may be delivered late. The program may put its own on
// top and pass signals down, so each action that is replaced gets a different one.
#define HANDLER(number)                                                                            \
    static void handle_##number(int signal, siginfo_t *info, void *context)                        \
    {                                                                                              \
        handle(&replaced[number], signal, info, context);                                          \
    }

static struct sigaction replaced[4];
HANDLER(0)
HANDLER(1)
HANDLER(2)
HANDLER(3)

static void install_handler(void)
{
    static void (*const handlers[])(int, siginfo_t *, void *) = {handle_0, handle_1, handle_2,
                                                                 handle_3};
    static size_t used;
    struct sigaction action;
    sigaction(SIGSEGV, NULL, &action);
    size_t slot = used;
    for (size_t i = 0; i < used; i++) {
        if (action.sa_sigaction == handlers[i])
            return;
        slot = action.sa_sigaction == replaced[i].sa_sigaction ? i : slot;
    }
    slot = min_u64(slot, COUNT_OF(handlers) - 1);
    used = max_u64(used, slot + 1);
    replaced[slot] = action;
    action.sa_sigaction = handlers[slot];
    action.sa_flags = (int)((action.sa_flags & ~SA_RESETHAND) | SA_SIGINFO | SA_ONSTACK);
    sigaction(SIGSEGV, &action, NULL);
}

bool write_barrier_raise(struct span pages)
{
    if (watch(pages))
        return true;
    install_handler();
    turn++;
    return mprotect((void *)pages.start, pages.size, PROT_READ) == 0;
}

void write_barrier_lower(struct span pages)
{
    turn += turn % 2;
    if (faults >= 0) {
        ioctl(faults, UFFDIO_UNREGISTER, &pages); // if they were not replaced after all
        ioctl(faults, UFFDIO_WAKE, &pages);
    }
}
