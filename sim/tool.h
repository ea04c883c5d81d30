// What the simulated CUPTI attaches to the simulated driver.
#pragma once
#include "queue.h"

struct tool_record {
    const struct work *work;
    uint32_t correlation;
    int device;
    uint32_t stream;
    const char *kernel_name;
    bool is_from_host; // for a copy
    bool is_to_host;
    int64_t start;
    int64_t end;
};

struct tool {
    // Runs on the caller's thread, with the lock held. Zero leaves the work unrecorded.
    uint32_t (*queued)(void);
    // Runs on the stream's thread, without the lock. The times are those of clock_ns().
    void (*finished)(const struct tool_record *record);
};

__attribute__((visibility("default"))) void culvert_sim_attach(const struct tool *tool);
