// Keeps two copies of some memory equal while both are being written. A baseline holds what they
// last agreed on, so a difference from it is that side's change. Only changed bytes are stored, an
// aligned word at a time, so the other side's writes are not lost and no word is torn.
#pragma once
#include "base/spans.h"

#define CHANGE_BYTES 64
#define CHANGE_WORDS (CHANGE_BYTES / sizeof(uint64_t))

// One copy. Both pointers stand for the address `start`, and reach over whole aligned blocks.
struct replica {
    uint64_t start;
    uint8_t *memory;
    uint8_t *baseline; // may be null, except to find changes
};

struct change {
    uint64_t address; // of a block
    uint64_t mask;    // a bit for each byte that changed
    uint64_t words[CHANGE_WORDS];
};

// The bits of a change's mask that lie in the span.
uint64_t change_mask_of(uint64_t block, struct span bytes);

// Lists those of the bytes that differ, or all if `forced`, and brings the baseline up to date.
// There must be room for every block that the span touches. Returns how many it listed.
size_t changes_collect(struct replica from, struct span bytes, bool forced, struct change *changes);

void change_apply(struct replica to, const struct change *change);

// Both steps, for copies in one process. `to` stands for the same address as `from`.
void changes_copy(struct replica from, uint8_t *to, struct span bytes);
