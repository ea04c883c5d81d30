// cvBatch: several queries in one round trip, each served as if it had come alone.
//   request: a count; then for each step a batch_step and, as a blob, the call's arguments
//   reply:   for each step that ran, its result and, as a blob, its reply
#pragma once
#include <stdint.h>

#define BATCH_STEP_LIMIT 4096

struct batch_step {
    uint16_t call;
    // Its one output is a handle for the steps that follow. If it gives none, the batch ends.
    uint16_t gives_handle;
    // Counted from 1, the word of its arguments that this handle replaces; or zero.
    uint32_t handle_word;
};
