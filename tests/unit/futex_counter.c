#include "os/futex_counter.h"

#include <pthread.h>
#include <sched.h>

#include "unit.h"

#define ROUNDS 20000
#define BYSTANDERS 2

// With no peer check, a lost wake-up is a hang and not a pause.
static const struct wait_policy for_good = {0};
static struct futex_counter asked;
static struct futex_counter answered;

static void *answer_each_round(void *unused)
{
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        EXPECT(counter_await(&asked, round, &for_good, NULL) && counter_read(&asked) == round);
        counter_raise(&answered, round);
    }
    return unused;
}

// Woken every round for nothing, it goes back to sleep just as the other thread does.
static void *await_the_last_round(void *unused)
{
    EXPECT(counter_await(&asked, ROUNDS, &for_good, NULL) && counter_read(&asked) == ROUNDS);
    return unused;
}

TEST(a_beacon_wakes_all_of_its_sleepers)
{
    pthread_t threads[1 + BYSTANDERS];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        EXPECT(
            !pthread_create(&threads[i], NULL, i ? await_the_last_round : answer_each_round, NULL));
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        counter_raise(&asked, round);
        EXPECT(counter_await(&answered, round, &for_good, NULL));
    }
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
}

static uint32_t word_once_armed(void)
{
    uint32_t word;
    while ((word = asked.asleep) % 2 == 0)
        sched_yield();
    return word;
}

// Otherwise a second waiter, held up just before its system call, would sleep through the raise.
// That window is too narrow for the test above to hit.
TEST(sleeping_again_never_restores_the_futex_word)
{
    pthread_t sleeper;
    EXPECT(!pthread_create(&sleeper, NULL, await_the_last_round, NULL));
    uint32_t before = word_once_armed();
    counter_raise(&asked, 1);
    EXPECT(word_once_armed() != before);
    counter_raise(&asked, ROUNDS);
    pthread_join(sleeper, NULL);
}
