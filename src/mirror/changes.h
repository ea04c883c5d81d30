// The two halves of a mirror whose copies are on different machines. Each side has a twin of its
// own, and changes cross as a list. Memory and twin are whole blocks, aligned alike.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

#define CHANGE_BYTES 64

struct change {
    uint64_t block; // its number
    uint64_t mask;  // a bit for each byte that changed
    uint64_t words[CHANGE_BYTES / sizeof(uint64_t)];
};

// Whether any of the bytes differ from the twin's.
bool changes_exist(const uint8_t *memory, const uint8_t *twin, struct span bytes);

// Lists those of the bytes that differ, or all if `forced`, and brings the twin up to date. There
// must be room for every block that the span touches. Returns how many it listed.
size_t changes_collect(const uint8_t *memory, uint8_t *twin, struct span bytes, bool forced,
                       struct change *changes);

// Stores only the listed bytes, a word at a time, as mirror_push() does.
void change_apply(uint8_t *memory, uint8_t *twin, const struct change *change);
