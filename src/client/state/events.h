// The records of events. Those that another process can see have none, so every call on them
// waits. Everything here needs the state lock.
#pragma once
#include "client/state/contexts.h"

struct event {
    struct context *context;
    uint64_t last;     // the sequence of the latest deferred call that names it
    uint64_t recorded; // that of its latest deferred record
    uint64_t capture;  // that its latest record may be part of, or zero
    bool timed;
    struct position position; // of its latest record
    moment found_complete;
    struct fence fence; // that is written just before its latest record, if there is one
    int64_t ask_after;  // a fault would leave the fence unwritten, so then the driver is asked
};

void event_add(CUevent handle, struct context *context, unsigned flags);
struct event *event_find(CUevent handle);
void event_drop(CUevent handle);
void events_drop_all(struct context *context);

void event_note_record(struct event *event, struct position position, uint64_t capture,
                       struct fence fence);

// The latest work, a graph for one, may record any event.
void events_note_unknown_records(void);

// The work that a wait for the event would wait for.
struct position event_position(const struct event *event);

// The driver or a fence has said so, when asked after the moment.
void event_note_complete(struct event *event, moment asked, enum news news);

bool event_is_complete(const struct event *event);
