// The worker's stand-ins for the program's own memory, which is never remapped.
//
// One sparse file shadows the whole address space, each byte at the offset that is its address. The
// worker maps a range's pages at the program's address, and the client maps a view of them, so two
// ranges can share a page. The caller keeps shadows from being made or removed concurrently.
#pragma once
#include <stdatomic.h>

#include "base/range_index.h"
#include "wire/cuda_api.h"

struct shadow {
    struct span span;      // the program's bytes
    uint8_t *view;         // of the first; null if the worker maps the program's own shared file
    uint64_t device_start; // differs from span.start if the worker uses that address itself
};

// `neighbours` holds the other shadows. `file` is that of a shared mapping, at whose `offset` the
// range's first page lies; or -1.
CUresult shadow_make(struct shadow *shadow, const struct range_index *neighbours, int file,
                     uint64_t offset);
void shadow_remove(const struct shadow *shadow, const struct range_index *neighbours);

// Lets the program use a __managed__ variable at the driver's address for it.
CUresult shadow_managed_variable(struct span variable, uint64_t owner);

// The worker brings them up to date only in a call that waits.
extern atomic_bool has_managed_variables;
