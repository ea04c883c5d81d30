// __managed__ variables. The driver puts them in managed memory that only this process can touch,
// so each is mirrored into pages that the client maps at the same address.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

extern _Atomic size_t variable_count;

static inline bool variables_exist(void)
{
    return atomic_load_explicit(&variable_count, memory_order_relaxed);
}

void variables_push(void); // the program's changes, to the GPU
void variables_pull(void);

// Counts the calls under way that may free variables.
void variables_pause(int change);

// For a context, module or library that has ended.
void variables_drop(uint64_t ended);
