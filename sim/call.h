// How every entry point of the simulated driver starts and ends.
//
// One lock guards all of the simulator's state. An entry point holds it from ENTER to its return,
// except while it waits. A stream's thread holds it except while it runs a piece of work.
#pragma once
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>

// Whatever it declares and the simulator defines is exported.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

extern pthread_mutex_t sim_lock;

enum need {
    NEED_NOTHING,
    NEED_INIT,
    NEED_CONTEXT,     // a current one that is alive
    NEED_GOOD_CONTEXT // and that has had no fault, and is not of version 1
};

struct call {
    CUresult refusal;
    CUcontext context; // the current one, if any
    bool per_thread;   // called as _ptsz or _ptds
    bool locked;
};

struct call call_enter(const char *name, enum need need);
void call_leave(struct call *call);

// Declares `call`, or returns the reason why the call cannot be made.
#define ENTER(need)                                                                                \
    __attribute__((cleanup(call_leave))) struct call call = call_enter(__func__, need);            \
    if (call.refusal)                                                                              \
    return call.refusal

#define TRY(expression)                                                                            \
    do {                                                                                           \
        CUresult tried = (expression);                                                             \
        if (tried)                                                                                 \
            return tried;                                                                          \
    } while (0)

#define REQUIRE(condition, error) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_##error)

// Stores a result through an output pointer, unless the pointer is null, which is an error.
#define ANSWER(output, value)                                                                      \
    ((output) ? (*(output) = (value), CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE)

// Zeroed memory. A simulator that runs out of it aborts.
void *must_allocate(size_t size);

// CULVERT_SIM_SKIP_UNKNOWN: kernels with no twin do nothing, instead of being missing.
bool skipping_unknown(void);

// The first attribute of some kind that the simulated release lacks.
unsigned attribute_limit(unsigned in_13_0, unsigned in_headers);
