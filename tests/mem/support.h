// What the tests of libculvert-mem share. They state only what NVIDIA's driver does too.
#pragma once
#include <cuda.h>
#include <stdbool.h>

#include "../unit/unit.h"
#include "base/numbers.h"
#include "culvert/mem.h"

// Ends the test unless a call of the driver, the runtime or the library returns zero.
#define OK(call) expect_zero((int)(call), #call, __FILE__, __LINE__)
void expect_zero(int result, const char *call, const char *file, int line);

#define SKIPPED 77
_Noreturn void skip(const char *reason);

// Starts CUDA if need be, and makes the primary context current on this thread.
CUcontext use_primary_context(void);

CUdeviceptr allocate(size_t size);

// A reservation, with memory mapped and accessible in parts of it.
CUdeviceptr reserve(size_t size);
void map_new_memory(CUdeviceptr start, size_t size);

// The library's answer, which must be the driver's too.
enum culvert_mem_type checked_type(uint64_t address);

struct event {
    enum culvert_mem_event kind;
    struct span span;
    bool driver_had_it; // when the listener ran
};

// Starts to record events. It expects the hooks that CULVERT_TEST_HOOKS names, if that is set.
void record_events(void);

// Takes the oldest event about memory at `start` off the record. Its size is zero if there is none.
struct event take_event(uint64_t start);

// Exactly this one event was recorded about `start`, while the driver had the memory.
#define EXPECT_EVENT(kind, start, size) EXPECT(only_event_is(kind, (uint64_t)(start), size))
bool only_event_is(enum culvert_mem_event kind, uint64_t start, size_t size);

// Runs the function on that many threads, which start together, and joins them.
void run_on_threads(unsigned count, void (*run)(unsigned number));
