// Memory that two processes map. It is not counted against /dev/shm.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

#define HUGE_PAGE_BYTES (2 * MIB)

// The largest that this process may create, by `ulimit -f`.
uint64_t shared_file_size_limit(void);

// Returns a memfd whose size is sealed, or -1 with errno set.
int shared_file_create(const char *name, uint64_t size);

// Maps a file from the peer, if it is large enough and cannot shrink under us. Else NULL.
void *shared_file_map(int file, uint64_t offset, uint64_t size);

// Maps any file at a multiple of the huge page size, since a huge page can be mapped nowhere else.
// The pages are writable if the descriptor is.
void *shared_file_map_aligned(int file, uint64_t offset, size_t size);
