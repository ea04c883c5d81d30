// Keeps two copies of some memory equal while both are being written.
// A twin holds what both sides last agreed on, so a difference from it is that side's change.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The caller keeps two threads from working on one mirror.
struct mirror {
    uint8_t *near;
    uint8_t *far; // at the same offset within a word as `near`
    uint8_t *twin;
    size_t size;
};

// Makes the twin, and overwrites the far side with the near one. False if memory ran out.
bool mirror_start(struct mirror *mirror);
void mirror_stop(struct mirror *mirror);

// Each stores only the bytes that changed, one aligned word at a time, so neither the other side's
// writes nor the neighbours' are lost and no word is torn. True if anything had changed.
bool mirror_push(struct mirror *mirror);
bool mirror_pull(struct mirror *mirror);
