// The driver that the worker has loaded, and the layers that stand before it.
#pragma once
#include <stdatomic.h>

#include "os/futex_counter.h"
#include "worker_calls.h"

// Each table has the functions of the one before, but for those that its layer wraps. A function
// that the driver lacks returns CUDA_ERROR_NOT_SUPPORTED.
enum layer {
    LAYER_NATIVE,
    LAYER_BACKING,  // makes device memory of pieces that can be swapped out
    LAYER_OBJECTS,  // records what calls make and end
    LAYER_POLICIES, // may refuse a call or hold it back
    LAYER_COUNT
};

// Of each there is a legacy and a per-thread variant.
extern struct driver driver_tables[LAYER_COUNT][2];
extern _Thread_local bool driver_is_per_thread;

// The client's calls go through `driver`, in the variant that the call being served asked for. A
// policy makes or ends the client's objects through the second, and asks questions of the last.
extern _Thread_local const struct driver *driver;
#define tracked_driver (&driver_tables[LAYER_OBJECTS][driver_is_per_thread])
#define backed_driver (&driver_tables[LAYER_BACKING][driver_is_per_thread])
#define native_driver (&driver_tables[LAYER_NATIVE][driver_is_per_thread])

// Fills the native tables. Returns NULL, or why it failed.
const char *driver_load(const char *path);

// Fills a table from the one below, for its layer to cover.
static inline struct driver *layer_from_below(enum layer layer, int variant)
{
    driver_tables[layer][variant] = driver_tables[layer - 1][variant];
    return &driver_tables[layer][variant];
}

void driver_select(bool per_thread_stream);

// Makes the context current on this thread, unless it already is. A new context may get an ended
// one's address, so the ends are counted.
CUresult context_enter(CUcontext context);
extern _Atomic uint64_t context_endings;

// Set for calls of the worker's own that may fail, to keep them out of the program's log callbacks.
extern _Thread_local bool driver_is_quiet;

// Between these, the worker's own calls do not spoil a capture either.
struct quiet {
    CUstreamCaptureMode mode;
    bool was_quiet;
};
struct quiet quiet_begin(void);
void quiet_end(struct quiet quiet);

CUresult describe_function(CUfunction function, bool is_kernel, struct function_facts *facts,
                           struct parameter_place *places, size_t capacity);

// About the request that this thread is serving.
struct serving {
    bool is_deferred;       // so it must not be refused, which would poison the client
    struct log_line **logs; // where to keep what the driver logs, if the client waits for the call
    bool ends_thread;       // the channel is to get a new one afterwards
    bool driver_lacks_function;
    uint32_t correlation;   // while its handler runs
    struct span buffers[2]; // of the request, while a copy uses them as pageable memory
};

extern _Thread_local struct serving serving;
extern struct wait_policy channel_wait;
