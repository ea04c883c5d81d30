#include "call.h"

#include <errno.h>
#include <stdlib.h>

#include "base/log.h"
#include "checkpoint.h"
#include "context.h"
#include "device.h"
#include "hardware.h"
#include "ledger.h"

pthread_mutex_t sim_lock = PTHREAD_MUTEX_INITIALIZER;

// Set by the entry points of per_thread.S.
_Thread_local bool next_call_is_per_thread;

static bool initialized;
static bool forked; // after cuInit, so the streams' threads are gone and the lock may be held

// From CULVERT_SIM_FAIL=SYMBOL:NTH:ERROR.
static struct {
    char symbol[64];
    long calls_left;
    CUresult error;
} injected;

void *must_allocate(size_t size)
{
    void *memory = calloc(1, size ? size : 1);
    if (!memory) {
        log_error("the simulator cannot allocate %zu bytes", size);
        abort();
    }
    return memory;
}

bool skipping_unknown(void)
{
    const char *value = getenv("CULVERT_SIM_SKIP_UNKNOWN");
    return value && strcmp(value, "1") == 0;
}

__attribute__((constructor)) static void read_injected_fault(void)
{
    const char *text = getenv("CULVERT_SIM_FAIL");
    if (!text)
        return;
    size_t length = strcspn(text, ":");
    char *end = (char *)text + length;
    long nth = *end == ':' ? strtol(end + 1, &end, 10) : 0;
    long error = *end == ':' ? strtol(end + 1, &end, 10) : 0;
    if (*end || nth < 1 || error < 1 || length >= sizeof injected.symbol) {
        log_warn("CULVERT_SIM_FAIL=%s is ignored: set it to SYMBOL:NTH:ERROR", text);
        return;
    }
    memcpy(injected.symbol, text, length);
    injected.calls_left = nth;
    injected.error = (CUresult)error;
}

static CUresult refusal_of(const char *name, enum need need, CUcontext context)
{
    checkpoint_admit(name);
    if (injected.calls_left && strcmp(name, injected.symbol) == 0 && --injected.calls_left == 0)
        return injected.error;
    REQUIRE(need < NEED_INIT || initialized, NOT_INITIALIZED);
    if (need < NEED_CONTEXT)
        return CUDA_SUCCESS;
    REQUIRE(context, INVALID_CONTEXT);
    REQUIRE(context->active, CONTEXT_IS_DESTROYED);
    if (need < NEED_GOOD_CONTEXT)
        return CUDA_SUCCESS;
    REQUIRE(context->api_version >= MODERN_API_VERSION, INVALID_CONTEXT);
    return context->fault;
}

struct call call_enter(const char *name, enum need need)
{
    struct call call = {.per_thread = next_call_is_per_thread, .context = context_current()};
    next_call_is_per_thread = false;
    if (forked) {
        call.refusal = CUDA_ERROR_NOT_INITIALIZED;
        return call;
    }
    pthread_mutex_lock(&sim_lock);
    call.locked = true;
    call.refusal = refusal_of(name, need, call.context);
    return call;
}

void call_leave(struct call *call)
{
    if (call->locked)
        pthread_mutex_unlock(&sim_lock);
}

static void note_fork(void)
{
    forked = true;
}

CUresult cuInit(unsigned flags)
{
    ENTER(NEED_NOTHING);
    REQUIRE(flags == 0, INVALID_VALUE);
    if (initialized)
        return CUDA_SUCCESS;
    TRY(devices_discover());
    pthread_atfork(NULL, NULL, note_fork);
    if (!strstr(program_invocation_short_name, "nvml")) // that worker only asks for the devices
        ledger_join();
    initialized = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
    return ANSWER(version, sim_cuda_version());
}

unsigned attribute_limit(unsigned in_13_0, unsigned in_headers)
{
    int version = sim_cuda_version();
    return version > CUDA_VERSION ? in_headers + 16 : version > 13000 ? in_headers : in_13_0;
}
