// The relocator and the patcher on their own, with the functions of prologues.S.
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "../unit/unit.h"
#include "base/numbers.h"
#include "mem/patch.h"

#define ARGUMENT_COUNT 3
#define THREAD_COUNT 6

typedef int function(int);

function frame, marked, relative_with_immediate, relative_vector, short_condition, near_condition,
    counter_condition, short_jump, near_jump, indirect_jump, near_call, slow, tiny,
    across_cache_lines, loops_into_itself, returns_into_itself, too_short;

static function *const movable[] = {frame,
                                    marked,
                                    relative_with_immediate,
                                    relative_vector,
                                    short_condition,
                                    near_condition,
                                    near_jump,
                                    counter_condition,
                                    short_jump,
                                    indirect_jump,
                                    near_call,
                                    tiny,
                                    across_cache_lines,
                                    slow};

#define COUNT COUNT_OF(movable)

// Within a jump's reach, as part of this program.
static _Alignas(PAGE_BYTES) struct {
    uint8_t count_the_call[6];
    uint8_t trampoline[TRAMPOLINE_BYTES];
} landings[PAGE_BYTES / 32];

static struct patch patches[COUNT];
static int expected[COUNT][ARGUMENT_COUNT];
static unsigned hooked_calls;
static atomic_uint threads_running;
static atomic_bool stop;

static void prepare(void)
{
    for (size_t i = 0; i < COUNT; i++) {
        for (int argument = 0; argument < ARGUMENT_COUNT; argument++)
            expected[i][argument] = movable[i](argument);
        int32_t to_counter =
            (int32_t)((uintptr_t)&hooked_calls - (uintptr_t)landings[i].trampoline);
        memcpy(mempcpy(landings[i].count_the_call, "\xff\x05", 2), &to_counter, 4); // incl
        EXPECT(!prologue_move((uint8_t *)movable[i], landings[i].trampoline, &patches[i].prologue));
        EXPECT(jump_encode(patches[i].jump, patches[i].prologue.start, &landings[i]));
    }
    EXPECT(mprotect(landings, PAGE_BYTES, PROT_READ | PROT_EXEC) == 0);
}

static void call_all(void)
{
    for (size_t i = 0; i < COUNT; i++)
        for (int argument = 0; argument < ARGUMENT_COUNT; argument++)
            EXPECT(movable[i](argument) == expected[i][argument]);
}

TEST(patched_functions_do_the_same)
{
    prepare();
    EXPECT(patches_apply(patches, COUNT));
    call_all();
    EXPECT(hooked_calls == COUNT * ARGUMENT_COUNT);
    EXPECT(memcmp((const uint8_t *)marked, "\xf3\x0f\x1e\xfa\xe9", 5) == 0);
}

TEST(unsafe_prologues_are_refused)
{
    struct prologue prologue;
    uint8_t *out = landings[0].trampoline;
    EXPECT(strstr(prologue_move((uint8_t *)loops_into_itself, out, &prologue), "branches into"));
    EXPECT(strstr(prologue_move((uint8_t *)returns_into_itself, out, &prologue), "return into"));
    EXPECT(strstr(prologue_move((uint8_t *)too_short, out, &prologue), "shorter"));
    uint8_t far_away[TRAMPOLINE_BYTES];
    EXPECT(strstr(prologue_move((uint8_t *)indirect_jump, far_away, &prologue), "too far"));
}

static void *keep_calling(void *unused)
{
    threads_running++;
    while (!stop) {
        call_all();
        for (int i = 0; i < 20; i++)
            EXPECT(slow(i) == i + 4);
    }
    return unused;
}

TEST(threads_run_the_functions_being_patched)
{
    pthread_t threads[THREAD_COUNT];
    prepare();
    for (size_t i = 0; i < THREAD_COUNT; i++)
        EXPECT(pthread_create(&threads[i], NULL, keep_calling, NULL) == 0);
    while (threads_running < THREAD_COUNT)
        sched_yield();
    EXPECT(patches_apply(patches, COUNT));
    stop = true;
    for (size_t i = 0; i < THREAD_COUNT; i++)
        EXPECT(pthread_join(threads[i], NULL) == 0);
    hooked_calls = 0;
    call_all();
    EXPECT(hooked_calls == COUNT * ARGUMENT_COUNT);
    EXPECT(signal(SIGTRAP, SIG_DFL) == SIG_DFL);
}
