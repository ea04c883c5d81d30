// The thread that asks NVML, for gpus.c.
#pragma once
#include "server/state/gpus.h"

struct holding {
    pid_t process;
    unsigned gpu;
    uint64_t bytes;
};

struct sample {
    struct survey survey;
    struct holding *holdings; // from malloc
    size_t holding_count;
};

// Returns a descriptor that is readable while a sample is ready, or -1.
int sampler_start(const char *nvml);

// Ask again only once the sample has been taken.
void sampler_ask(void);

// Replaces `sample`, if a new one is ready.
bool sampler_take(struct sample *sample);
