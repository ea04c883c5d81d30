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

// These go around a call that may free variables. `ended` is the context, module or library that
// it ended, or zero.
void variables_pause(void);
void variables_resume(uint64_t ended);
