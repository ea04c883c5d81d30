// Threads that share out work on large ranges of memory. One core cannot keep up with the bus.
#pragma once
#include "base/numbers.h"

void pool_copy(void *to, const void *from, size_t size);

// The same for bytes that the GPU reads next. It reads memory twice as fast as the CPU's caches.
void pool_copy_uncached(void *to, const void *from, size_t size);

// For whole pages of the program's, parts of which a sanitizer would not let memcpy read.
void pool_copy_pages(void *to, const void *from, size_t size);

// Gives new shared memory its pages: huge ones where they fit and the kernel can.
void pool_populate(void *pages, size_t size);

// Has `read` look at all of the bytes, in parts that start at multiples of a page.
void pool_read(void (*read)(char *unused, const char *bytes, size_t size), const void *bytes,
               size_t size);

// The threads stop polling for another job, and leave their cores to the program.
void pool_rest(void);
