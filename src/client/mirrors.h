// Keeps the program's own memory equal to its shadow, where the GPU may use it.
//
// A registered range starts *hidden*: only explicit copies move its bytes. It is *exposed* once a
// kernel could know its address, and from then on changes go out before work and come back after
// it. A *loan* is pageable memory that a graph copies; it goes out before each graph launch.
#pragma once
#include "client/call.h"

#define COSTLY_BYTES (256 * MIB) // exposing this much earns a warning

extern _Atomic size_t mirror_count;

static inline bool mirrors_exist(void)
{
    return atomic_load_explicit(&mirror_count, memory_order_relaxed);
}

// Whether CULVERT_MIRROR says to assume that kernels use all host memory.
bool mirrors_are_strict(void);

// Exposes what the call's arguments point to, and sends out the program's changes.
CUresult mirrors_before(const struct call *call);

void mirrors_push(bool with_loans);
void mirrors_pull(void);

// `file` and `offset` are as for shadow_make().
CUresult mirror_add_registered(struct span span, int file, uint64_t offset, uint64_t *device_start);
void mirror_remove_registered(uint64_t start);

CUresult mirrors_expose(struct span span);
bool mirror_is_hidden(uint64_t address);

// Moves bytes of a hidden range to or from its shadow when the stream gets there.
CUresult mirror_transfer_in_stream(struct span span, bool to_program, CUstream stream);

// Makes a host range usable by graphs, whatever parts of it are pageable or registered.
CUresult mirrors_lend(struct span span);
void mirrors_end_loans(void);
