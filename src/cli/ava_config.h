// The guest.conf of AvA (github.com/utcs-scea/ava), which is in libconfig's syntax.
#pragma once
#include <stdint.h>

#include "base/log.h"

// What the file leaves out has AvA's default.
struct ava_config {
    char channel[32];
    char manager_address[300];
    uint64_t gpu_memory; // in bytes, summed over the GPUs that it asks for; zero for none
};

// Other keys are passed over.
bool ava_config_read(const char *path, struct ava_config *config, struct problem *problem);
