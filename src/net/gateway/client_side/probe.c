#include "net/gateway/client_side/probe.h"

#include <pthread.h>

#include "base/log.h"
#include "net/gateway/client_side/dial.h"
#include "os/thread.h"

// After the first usable answer, the rest get this part of CULVERT_CONNECT_TIMEOUT, and more on a
// slow link or a busy machine.
#define STRAGGLERS_PART 10
#define STRAGGLERS_FACTOR 3

// Threads that were given up on may still write here.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t news;
static struct candidate candidates[CANDIDATE_LIMIT];
static size_t count;
static size_t finished;
static struct question asked;

static void finish(struct candidate *candidate, const struct candidate *outcome)
{
    pthread_mutex_lock(&lock);
    *candidate = *outcome;
    finished++;
    pthread_cond_signal(&news);
    pthread_mutex_unlock(&lock);
}

static void *ask(void *argument)
{
    struct candidate outcome = *(struct candidate *)argument;
    outcome.has_answered = dial_question(&outcome.address, &outcome.endpoint, &asked,
                                         &outcome.answer, &outcome.silence);
    finish(argument, &outcome);
    return NULL;
}

// Under the lock.
static void add(struct candidate candidate, void *(*work)(void *candidate))
{
    if (count == CANDIDATE_LIMIT) {
        log_once(LOG_WARN, "only the first %d addresses of the servers are asked", CANDIDATE_LIMIT);
        return;
    }
    struct candidate *added = &candidates[count++];
    *added = candidate;
    problem_set(&added->silence, "it did not answer in time");
    if (!thread_start("culvert-probe", work, added)) {
        problem_set(&added->silence, "no thread was left to ask it");
        finished++;
    }
}

static void *look_up_and_ask(void *argument)
{
    struct candidate *first = argument;
    struct candidate named = *first;
    struct endpoint endpoints[ENDPOINT_LIMIT];
    size_t found = dial_look_up(&named.address, endpoints, &named.silence);
    if (!found) {
        finish(first, &named);
        return NULL;
    }
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < found; i++) {
        struct candidate one = {
            .address = found > 1 ? endpoint_address(&endpoints[i], &named.address) : named.address,
            .endpoint = endpoints[i],
            .place = named.place,
            .silence = first->silence};
        if (i)
            add(one, ask);
        else
            *first = one;
    }
    pthread_mutex_unlock(&lock);
    return ask(first);
}

static void await_answers(bool any_will_do)
{
    int64_t began = clock_ns();
    int64_t timeout_ns = greeting_timeout_ns();
    int64_t deadline = began + timeout_ns;
    for (int64_t now; finished < count && (now = clock_ns()) < deadline;) {
        for (const struct candidate *at = candidates; at < candidates + count; at++) {
            if (at->has_answered && at->answer.offer.presence == JOB_RUNS_HERE && asked.job)
                return;
            int64_t soon = now + timeout_ns / STRAGGLERS_PART + STRAGGLERS_FACTOR * (now - began);
            if (at->has_answered && (any_will_do || !*at->answer.lack) && soon < deadline)
                deadline = soon;
        }
        pthread_cond_timedwait(&news, &lock,
                               &(struct timespec){deadline / NS_PER_S, deadline % NS_PER_S});
    }
}

size_t probe(const char *servers, const struct question *question, bool any_will_do,
             struct candidate found[CANDIDATE_LIMIT])
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&news, &attributes);
    pthread_condattr_destroy(&attributes);
    asked = *question;
    pthread_mutex_lock(&lock);
    for (struct candidate named = {0}; servers && !address_list_next(&servers, &named.address);
         named.place++)
        add(named, look_up_and_ask);
    await_answers(any_will_do);
    size_t total = count;
    memcpy(found, candidates, total * sizeof *found);
    pthread_mutex_unlock(&lock);
    return total;
}
