// Gives each call that starts or awaits work a correlation, for as long as a profiler or the trace
// wants to know what the GPU did for it.
#pragma once
#include <stdbool.h>

#include "protocol/activity.h"

struct observed_call {
    const char *name;
    CUpti_CallbackId driver_id;
    CUpti_CallbackId runtime_id; // of the runtime's function that does the same
    bool is_kernel_launch;
    const uint64_t *arguments;
    uint32_t correlation;
    CUresult result;
    uint64_t began; // these two are the profiler's
    uint64_t user_data;
};

struct profiler {
    void (*enter)(struct observed_call *call);
    void (*leave)(struct observed_call *call);
    void (*expect)(void); // records may follow
    void (*take)(const union activity *record);
    void (*fetched)(uint64_t began_ns, size_t dropped);
};

// For when CUDA has started.
void profile_start(void);

// The profiler stays attached for good, and says what it wants now. False if that includes the
// GPU's work and the server cannot record it.
bool profile_want(const struct profiler *profiler, bool wants_calls, bool wants_gpu);

// Passes on the records that are ready, or with `is_forced` all of work that has finished.
void profile_fetch(bool is_forced);

// The driver's name for one of CUPTI's ids, or NULL.
const char *driver_call_name(CUpti_CallbackId id);
