#include "mem/read_lock.h"

#include <sched.h>
#include <stdbool.h>

static atomic_uint threads_seen;
static _Thread_local unsigned thread_number; // from 1

// Each side raises its own flag and then reads the other's, so at least one of them gives way.
atomic_uint *read_begin(struct read_lock *lock)
{
    if (!thread_number)
        thread_number = ++threads_seen;
    atomic_uint *readers = &lock->slots[thread_number % READER_SLOTS].readers;
    ++*readers;
    if (lock->writing) {
        --*readers;
        pthread_mutex_lock(&lock->writer);
        ++*readers;
        pthread_mutex_unlock(&lock->writer);
    }
    return readers;
}

void write_begin(struct read_lock *lock)
{
    pthread_mutex_lock(&lock->writer);
    lock->writing = true;
    for (size_t i = 0; i < READER_SLOTS; i++)
        while (lock->slots[i].readers)
            sched_yield();
}

void write_end(struct read_lock *lock)
{
    lock->writing = false;
    pthread_mutex_unlock(&lock->writer);
}
