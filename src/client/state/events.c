#include "client/state/events.h"

#include <stdlib.h>

#include "base/handle_map.h"

static struct handle_map events;
static moment unknown_records;

void event_add(CUevent handle, struct context *context, unsigned flags)
{
    struct event *event = malloc(sizeof *event);
    if (!event)
        return;
    *event = (struct event){.context = context, .timed = !(flags & CU_EVENT_DISABLE_TIMING)};
    if (!handle_map_put(&events, (uintptr_t)handle, event))
        free(event);
}

struct event *event_find(CUevent handle)
{
    assert(this_thread.holds_state_lock);
    return handle ? handle_map_get(&events, (uintptr_t)handle) : NULL;
}

void event_drop(CUevent handle)
{
    free(handle_map_take(&events, (uintptr_t)handle));
}

static bool drop_if_in(void *event, void *context)
{
    if (((struct event *)event)->context != context)
        return false;
    free(event);
    return true;
}

void events_drop_all(struct context *context)
{
    handle_map_sweep(&events, drop_if_in, context);
    memset(context->event_pools, 0, sizeof context->event_pools);
}

void event_note_record(struct event *event, struct position position, uint64_t capture,
                       struct fence fence)
{
    event->position = position;
    event->capture = capture;
    event->fence = fence;
    event->ask_after = 0;
}

void events_note_unknown_records(void)
{
    unknown_records = progress_now();
}

struct position event_position(const struct event *event)
{
    return moment_is_before(unknown_records, event->position.at)
               ? event->position
               : (struct position){.at = unknown_records};
}

void event_note_complete(struct event *event, moment asked, enum news news)
{
    struct position position = event_position(event);
    if (!moment_is_before(asked, position.at)) {
        event->found_complete = asked;
        progress_note_position(position);
    }
    progress_note_news(event->context, asked, news);
}

bool event_is_complete(const struct event *event)
{
    struct position position = event_position(event);
    return !event->capture &&
           (!moment_is_before(event->found_complete, position.at) || position_is_reached(position));
}
