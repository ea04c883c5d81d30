#include "client/state/contexts.h"

#include <stdlib.h>

#include "base/handle_map.h"
#include "base/spans.h"

static struct handle_map contexts;
static struct context *newest;

struct context *context_find(CUcontext handle)
{
    assert(this_thread.holds_state_lock);
    return handle_map_get(&contexts, (uintptr_t)handle);
}

struct context *context_add(CUcontext handle, CUdevice device)
{
    static struct handle_map every_record; // keeps replaced records reachable
    struct context *context = calloc(1, sizeof *context);
    if (!context || !handle_map_put(&every_record, (uintptr_t)context, context)) {
        free(context);
        return NULL;
    }
    context->handle = handle;
    context->device = device;
    context->number = (uint32_t)every_record.count;
    context->legacy = context->progress.ended =
        (struct stream){.context = context, .blocking = true};
    context->next = newest;
    newest = context;
    return handle_map_put(&contexts, (uintptr_t)handle, context) ? context : NULL;
}

struct context *context_next(struct context *previous)
{
    struct context **link = previous ? &previous->next : &newest;
    while (*link && !(*link)->usable) {
        if ((*link)->destroyed)
            *link = (*link)->next;
        else
            link = &(*link)->next;
    }
    return *link;
}

bool is_fence(CUdeviceptr address)
{
    state_lock();
    bool found = this_thread.context && span_holds(this_thread.context->fence_words, address);
    state_unlock();
    return found;
}
