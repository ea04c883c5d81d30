#include "client/state/state.h"

#include "base/log.h"

_Thread_local struct thread this_thread;
pthread_mutex_t state_mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
struct clocks clocks = {.changes = 1};

CUresult refuse_once(atomic_flag *said, const char *name, const char *reason)
{
    if (!atomic_flag_test_and_set(said))
        log_warn("%s is not supported: %s", name, reason);
    return CUDA_ERROR_NOT_SUPPORTED;
}
