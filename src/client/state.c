#include "client/state.h"

#include "base/log.h"

_Thread_local struct thread this_thread;
pthread_mutex_t state_mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
struct clocks clocks = {.work = 1, .untracked = 1, .changes = 1};
_Atomic int open_captures;

static unsigned busy_contexts;
static pthread_cond_t work_began = PTHREAD_COND_INITIALIZER;

void context_set_busy(struct context *context, bool busy)
{
    if (context->busy == busy)
        return;
    context->busy = busy;
    if (!busy)
        busy_contexts--;
    else if (busy_contexts++ == 0)
        pthread_cond_signal(&work_began);
}

void context_note_idle(struct context *context, uint64_t work)
{
    context->idle_at = work;
    if (clocks.work == work)
        context_set_busy(context, false);
}

bool any_context_is_busy(void)
{
    return busy_contexts;
}

uint64_t await_outstanding_work(void)
{
    state_lock();
    while (!busy_contexts)
        pthread_cond_wait(&work_began, &state_mutex);
    uint64_t work = clocks.work;
    state_unlock();
    return work;
}

CUresult refuse_once(atomic_flag *said, const char *name, const char *reason)
{
    if (!atomic_flag_test_and_set(said))
        log_warn("%s is not supported: %s", name, reason);
    return CUDA_ERROR_NOT_SUPPORTED;
}
