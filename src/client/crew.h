// Threads that share out work on large ranges of memory. One core cannot keep up with the bus.
#pragma once
#include <stddef.h>

void crew_copy(void *to, const void *from, size_t size);

// Writes a zero to each page of new memory.
void crew_touch(void *pages, size_t size);
