// The fuzzer's side of sandbox.h. An access outside a mapping, or after its end, is caught.
#pragma once
#include "base/numbers.h"

void sandbox_prepare(void);

// Frees all that the sandboxed code holds, and gives its variables their first values.
void sandbox_reset(void);

// Zeroed pages; NULL if they are too many.
void *sandbox_map(size_t size);

// Writes a word into a mapping, as a process that shares it could.
void sandbox_scribble(size_t mapping, size_t offset, uint64_t word);

// A descriptor that stands for nothing, and may be closed once.
int sandbox_open(void);
