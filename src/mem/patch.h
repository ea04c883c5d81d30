// Writes jumps over the start of functions that other threads may be running.
#pragma once
#include "mem/prologue.h"

struct patch {
    struct prologue prologue;
    uint8_t jump[JUMP_BYTES];
    uint8_t old_head[2];
};

// Applies all of them, or none and sets the error text. `patches` must never be freed: a signal
// handler reads it.
bool patches_apply(struct patch *patches, size_t count);
