#include "worker/policy/suspend/gate.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "protocol/account.h"
#include "worker/policy/suspend/blockers.h"
#include "worker/policy/suspend/releases.h"
#include "worker/policy/suspend/suspend.h"

// A thread sets `stopped_by` and then reads `admission`; the closer sets `admission` and then reads
// `stopped_by`. Both pairs are sequentially consistent, so one of them sees the other.
struct pass {
    // During a call, the least strict admission that would have kept it out. Else ADMITS_ALL.
    alignas(CACHE_LINE) _Atomic enum admission stopped_by;
    enum admission stepped_out_as;
    atomic_bool taken; // by a thread that is alive
    struct pass *next;
};

void (*gate_after_stepping_out)(void);

static _Atomic enum admission admission;
static _Atomic unsigned waiters;
static _Thread_local struct pass *own_pass;

// It guards the rest, and changes to `admission`.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t opened = PTHREAD_COND_INITIALIZER;
static struct pass *passes;
static pthread_key_t exit_key;
static bool postponing;

static void return_pass(void *pass)
{
    ((struct pass *)pass)->taken = false;
}

static bool take_pass(void)
{
    pthread_mutex_lock(&lock);
    struct pass *pass = passes;
    while (pass && pass->taken)
        pass = pass->next;
    if (!pass && (pass = aligned_alloc(alignof(struct pass), sizeof *pass))) {
        if (!passes)
            pthread_key_create(&exit_key, return_pass);
        *pass = (struct pass){.next = passes};
        passes = pass;
    }
    if (pass) {
        pass->taken = true;
        pthread_setspecific(exit_key, pass);
    }
    pthread_mutex_unlock(&lock);
    return (own_pass = pass);
}

// Needs the lock.
static void await_admission(enum admission stopped_by)
{
    if (admission >= stopped_by) {
        waiters++;
        suspension_wake(&own_account->suspension);
        while (admission >= stopped_by)
            pthread_cond_wait(&opened, &lock);
        waiters--;
    }
    own_pass->stopped_by = stopped_by;
}

// False if the call has been answered here instead.
static bool wait_outside(const struct request_header *header, struct request *request,
                         CUresult *result)
{
    enum admission stopped_by = atomic_exchange(&own_pass->stopped_by, ADMITS_ALL);
    pthread_mutex_lock(&lock);
    bool answered = postponing && releases_answer(header, request, result);
    if (!answered)
        await_admission(stopped_by);
    pthread_mutex_unlock(&lock);
    return !answered;
}

bool gate_step_out(void)
{
    if (!own_pass || !own_pass->stopped_by)
        return false;
    own_pass->stepped_out_as = atomic_exchange(&own_pass->stopped_by, ADMITS_ALL);
    return true;
}

void gate_step_in(void)
{
    pthread_mutex_lock(&lock);
    await_admission(own_pass->stepped_out_as);
    pthread_mutex_unlock(&lock);
}

static void note(_Atomic int64_t *time, int64_t now)
{
    if (atomic_load_explicit(time, memory_order_relaxed) != now)
        atomic_store_explicit(time, now, memory_order_relaxed);
}

// The coarse clock takes a fraction of the time, and leaves the cache lines alone between ticks.
static void note_time(bool is_use)
{
    struct timespec tick;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &tick);
    int64_t now = tick.tv_sec * NS_PER_S + tick.tv_nsec;
    note(&own_account->suspension.last_call, now);
    if (is_use)
        note(&own_account->swap.last_use, now);
}

CUresult suspension_gate(const struct request_header *header, struct request *request,
                         CUresult (*serve)(const struct request_header *, struct request *))
{
    struct account_suspension *shared = &own_account->suspension;
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    if (!own_pass && !take_pass())
        return result;
    enum residency needs = header->call < CALL_LIMIT ? call_traits[header->call].residency : 0;
    enum admission stopped_by = needs == RESIDENCY_NEEDED ? ADMITS_PASSIVE : ADMITS_NONE;
    own_pass->stopped_by = stopped_by;
    if (admission >= stopped_by && !wait_outside(header, request, &result))
        return result;
    bool waits = !(header->flags & REQUEST_DEFERRED);
    if (waits) {
        shared->waiting_calls++;
        own_account->swap.uses_open += needs != RESIDENCY_POLL;
    }
    result = serve(header, request);
    note_time(needs != RESIDENCY_POLL || result == CUDA_ERROR_NOT_READY);
    enum blocker blocker = blocker_now();
    if (atomic_load_explicit(&shared->blocker, memory_order_relaxed) != blocker)
        atomic_store_explicit(&shared->blocker, blocker, memory_order_relaxed);
    if (waits) {
        own_account->swap.uses_open -= needs != RESIDENCY_POLL;
        shared->waiting_calls--;
    }
    atomic_store_explicit(&own_pass->stopped_by, ADMITS_ALL, memory_order_release);
    if (own_pass->stepped_out_as) {
        own_pass->stepped_out_as = ADMITS_ALL;
        gate_after_stepping_out();
    }
    return result;
}

void gate_set(enum admission wanted)
{
    pthread_mutex_lock(&lock);
    admission = wanted;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&opened);
}

enum admission gate_admission(void)
{
    return admission;
}

bool gate_is_clear(void)
{
    pthread_mutex_lock(&lock);
    const struct pass *pass = passes;
    for (enum admission stopped_by;
         pass && ((stopped_by = pass->stopped_by) == ADMITS_ALL || stopped_by > admission);)
        pass = pass->next;
    pthread_mutex_unlock(&lock);
    return !pass;
}

bool gate_has_waiters(void)
{
    return waiters;
}

void gate_postpone(bool postpones)
{
    pthread_mutex_lock(&lock);
    postponing = postpones;
    pthread_mutex_unlock(&lock);
}
