// A lock whose readers write only their own cache line, so that they scale. It is not recursive.
#pragma once
#include <pthread.h>
#include <stdalign.h>
#include <stdatomic.h>

#include "base/numbers.h"

#define READER_SLOTS 64 // further threads share them

struct read_lock {
    pthread_mutex_t writer;
    alignas(CACHE_LINE) atomic_bool writing;
    struct {
        alignas(CACHE_LINE) atomic_uint readers;
    } slots[READER_SLOTS];
};

// Returns what read_end needs.
atomic_uint *read_begin(struct read_lock *lock);

static inline void read_end(atomic_uint *readers)
{
    atomic_fetch_sub_explicit(readers, 1, memory_order_release);
}

void write_begin(struct read_lock *lock);
void write_end(struct read_lock *lock);
