// A jump covers several instructions, and a thread may have stopped between two of them. So first
// only the first instruction is replaced, by one that holds new callers. Once every thread has
// moved on, the jump's tail is written, and last its head, which lets the callers go.
#include "mem/patch.h"

#include <linux/membarrier.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/numbers.h"
#include "mem/errors.h"
#include "mem/threads.h"

static const uint8_t jump_to_itself[] = {0xeb, 0xfe};
static const uint8_t breakpoint[] = {0xcc};

static const struct patch *_Atomic trapping;
static _Atomic size_t trapping_count;
static struct sigaction programs_action;

// The part that one atomic store replaces. It must lie within one instruction and one cache line.
static size_t head_bytes(const struct patch *patch)
{
    bool ends_line = ((uintptr_t)patch->prologue.start + 1) % CACHE_LINE == 0;
    return patch->prologue.first_instruction_bytes < 2 || ends_line ? 1 : 2;
}

// ThreadSanitizer takes all code to be read-only.
__attribute__((no_sanitize("thread"))) static void write_byte(volatile uint8_t *place, uint8_t byte)
{
    *place = byte;
}

static void write_head(const struct patch *patch, const uint8_t *code)
{
    uint8_t *start = patch->prologue.start;
    if (head_bytes(patch) == 1)
        write_byte(start, code[0]);
    else // in C, a store that may be unaligned could be split
        __asm__ volatile("movw %w1, (%0)" : : "r"(start), "r"(code[0] | code[1] << 8) : "memory");
}

// Makes every core drop instructions that it has fetched already. Without kernel support, the
// cores' own snooping of stores has to do.
static void synchronise_cores(void)
{
    if (syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0) == 0)
        syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE, 0, 0);
}

static void on_trap(int number, siginfo_t *info, void *context)
{
    greg_t *next = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
    for (size_t i = 0; info->si_code == SI_KERNEL && i < trapping_count; i++) {
        if ((greg_t)trapping[i].prologue.start == *next - 1) {
            --*next;
            sched_yield();
            return;
        }
    }
    if (programs_action.sa_handler == SIG_DFL) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (programs_action.sa_flags & SA_SIGINFO) {
        programs_action.sa_sigaction(number, info, context);
    } else if (programs_action.sa_handler != SIG_IGN) {
        programs_action.sa_handler(number);
    }
}

// No loop fits in one byte, so there a breakpoint holds the callers. Returns whether any does.
static bool catch_traps(const struct patch *patches, size_t count)
{
    size_t first = 0;
    while (first < count && head_bytes(&patches[first]) > 1)
        first++;
    if (first == count)
        return false;
    const struct sigaction ours = {.sa_sigaction = on_trap,
                                   .sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK};
    sigaction(SIGTRAP, NULL, &programs_action);
    trapping = patches;
    trapping_count = count;
    return sigaction(SIGTRAP, &ours, NULL) == 0;
}

// Returns how many it changed.
static size_t protect(const struct patch *patches, size_t count, int protection)
{
    for (size_t i = 0; i < count; i++) {
        struct span pages = pages_of((uintptr_t)patches[i].prologue.start, JUMP_BYTES);
        if (mprotect((void *)pages.start, pages.size, protection) != 0)
            return i;
    }
    return count;
}

static bool rewrite(struct patch *patches, size_t count)
{
    for (struct patch *at = patches; at < patches + count; at++)
        write_head(at, head_bytes(at) == 1 ? breakpoint : jump_to_itself);
    synchronise_cores();
    bool is_safe = threads_await_progress();
    for (struct patch *at = patches; is_safe && at < patches + count; at++)
        for (size_t i = head_bytes(at); i < JUMP_BYTES; i++)
            write_byte(at->prologue.start + i, at->jump[i]);
    synchronise_cores();
    for (struct patch *at = patches; at < patches + count; at++)
        write_head(at, is_safe ? at->jump : at->old_head);
    synchronise_cores();
    return is_safe;
}

bool patches_apply(struct patch *patches, size_t count)
{
    size_t writable = protect(patches, count, PROT_READ | PROT_WRITE | PROT_EXEC);
    bool applied =
        writable == count ||
        FAIL(false, "the system forbids changing code (%m); set CULVERT_MEM_HOOKS=reloc");
    if (applied) {
        for (struct patch *at = patches; at < patches + count; at++)
            memcpy(at->old_head, at->prologue.start, sizeof at->old_head);
        bool traps = catch_traps(patches, count);
        applied = rewrite(patches, count);
        // A thread may have trapped and not have got its signal yet. If in doubt, the handler
        // stays.
        if (traps && applied && threads_await_progress())
            sigaction(SIGTRAP, &programs_action, NULL);
    }
    protect(patches, writable, PROT_READ | PROT_EXEC);
    return applied;
}
