// The manager's event loop. It runs the callbacks of the descriptors that are ready, and then
// gives each part of the manager a step, in which that acts on whatever has changed.
#pragma once
#include <event2/event.h>
#include <stdbool.h>

#include "base/clock.h"

extern struct event_base *loop;
extern bool manager_is_private;
extern bool manager_is_draining; // it refuses new clients, and will exit after the last

// Logs any failure. A second call does nothing.
bool loop_open(void);

// Calls `on_readable` whenever the descriptor is. Free the event before closing that.
struct event *loop_watch(int descriptor, event_callback_fn on_readable, void *argument);

// Has the steps run again by that time at the latest. It holds for one turn of the loop.
void loop_wake_by(int64_t deadline);

// Waits for descriptors or that time, and runs the callbacks. Logs any failure.
bool loop_turn(void);
