// Events that another process can see have no record, so every call on them waits.
#pragma once
#include "client/state.h"

// These need the state lock.
struct event *event_find(CUevent handle);
void event_drop(CUevent handle);
void events_drop_all(struct context *context);
