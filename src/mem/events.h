#pragma once
#include "base/numbers.h"
#include "culvert/mem.h"

// Calls every subscriber. Hold no lock.
void events_send(enum culvert_mem_event event, struct span span);
enum culvert_mem_status events_subscribe(culvert_mem_listener *listener, void *user);
