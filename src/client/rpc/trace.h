// The timeline that CULVERT_TRACE names.
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct trace_event {
    const char *name;
    const char *category;
    bool is_on_gpu; // in `stream`; otherwise on the calling thread
    uint32_t stream;
    int64_t start_ns;
    int64_t length_ns;
    uint64_t bytes;
    int result;
    uint32_t correlation;
};

// Returns whether a trace is wanted and can be written.
bool trace_start(void);
bool trace_is_on(void);
void trace_add(const struct trace_event *event);
