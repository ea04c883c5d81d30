#include "worker/policy/suspend/gate.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/clock.h"
#include "protocol/account.h"
#include "worker/policy/suspend/blockers.h"
#include "worker/policy/suspend/releases.h"
#include "worker/policy/suspend/suspend.h"

// A thread sets `inside` and then reads `closed`; the closer sets `closed` and then reads `inside`.
// Both pairs are sequentially consistent, so one of them sees the other.
struct pass {
    alignas(CACHE_LINE) atomic_bool inside;
    atomic_bool taken; // by a thread that is alive
    struct pass *next;
};

static atomic_bool closed;
static _Atomic unsigned waiters;
static _Thread_local struct pass *own_pass;

// It guards the rest, and changes to `closed`.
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

// False if the call has been answered here instead.
static bool wait_outside(const struct request_header *header, struct request *request,
                         CUresult *result)
{
    own_pass->inside = false;
    pthread_mutex_lock(&lock);
    bool answered = postponing && releases_answer(header, request, result);
    if (!answered) {
        waiters++;
        suspension_wake(&own_account->suspension);
        while (closed)
            pthread_cond_wait(&opened, &lock);
        waiters--;
        own_pass->inside = true;
    }
    pthread_mutex_unlock(&lock);
    return !answered;
}

// The coarse clock takes a fraction of the time, and leaves the cache line alone between ticks.
static void note_time(struct account_suspension *shared)
{
    struct timespec tick;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &tick);
    int64_t now = tick.tv_sec * NS_PER_S + tick.tv_nsec;
    if (atomic_load_explicit(&shared->last_call, memory_order_relaxed) != now)
        atomic_store_explicit(&shared->last_call, now, memory_order_relaxed);
}

CUresult suspension_gate(const struct request_header *header, struct request *request,
                         CUresult (*serve)(const struct request_header *, struct request *))
{
    struct account_suspension *shared = &own_account->suspension;
    CUresult result = CUDA_ERROR_OUT_OF_MEMORY;
    if (!own_pass && !take_pass())
        return result;
    own_pass->inside = true;
    if (closed && !wait_outside(header, request, &result))
        return result;
    bool waits = !(header->flags & REQUEST_DEFERRED);
    if (waits)
        shared->waiting_calls++;
    result = serve(header, request);
    note_time(shared);
    if (waits) {
        atomic_store_explicit(&shared->blocker, blocker_now(), memory_order_relaxed);
        shared->waiting_calls--;
    }
    atomic_store_explicit(&own_pass->inside, false, memory_order_release);
    return result;
}

void gate_close(void)
{
    pthread_mutex_lock(&lock);
    closed = true;
    pthread_mutex_unlock(&lock);
}

void gate_open(void)
{
    pthread_mutex_lock(&lock);
    closed = false;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&opened);
}

bool gate_is_clear(void)
{
    pthread_mutex_lock(&lock);
    const struct pass *pass = passes;
    while (pass && !pass->inside)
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
