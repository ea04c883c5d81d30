// A library for audit_torch.py. It compares the cache with the driver at each allocation, and again
// on request for every address that was ever allocated.
#include <pthread.h>
#include <stdlib.h>

#include "support.h"

#define EXPORT __attribute__((visibility("default")))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct seen {
    struct span span;
    bool is_live;
} * seen;

EXPORT size_t audit_allocations, audit_releases;

static void check_span(struct span span)
{
    checked_type(span.start);
    checked_type(span.start + span.size / 2);
    checked_type(span.start + span.size - 1);
}

static void listen(void *user, enum culvert_mem_event event, void *start, size_t size)
{
    struct span span = {(uintptr_t)start, size};
    pthread_mutex_lock(&lock);
    if (event == CULVERT_MEM_ALLOCATED) {
        check_span(span);
        seen = realloc(seen, (audit_allocations + 1) * sizeof *seen);
        EXPECT(seen);
        seen[audit_allocations++] = (struct seen){span, true};
    } else {
        audit_releases++;
        for (size_t i = 0; i < audit_allocations; i++)
            seen[i].is_live &= seen[i].span.start - span.start >= span.size;
    }
    pthread_mutex_unlock(&lock);
}

EXPORT int audit_start(void)
{
    OK(culvert_mem_subscribe(listen, NULL));
    return culvert_mem_hooks_in_use();
}

// Call it while nothing allocates or frees.
EXPORT void audit_all(void)
{
    for (size_t i = 0; i < audit_allocations; i++)
        check_span(seen[i].span);
}

EXPORT int audit_type(uint64_t address)
{
    return checked_type(address);
}

EXPORT bool audit_was_announced(uint64_t address)
{
    for (size_t i = 0; i < audit_allocations; i++)
        if (seen[i].is_live && address - seen[i].span.start < seen[i].span.size)
            return true;
    return false;
}
