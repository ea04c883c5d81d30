// Keeps the worker's addresses unused in this process.
#pragma once
#include "protocol/greeting.h"

// Holds a window and the free parts of the low band, once, and describes them in the hello.
void address_space_hold(struct hello *hello);

// Whether the address is one that only the worker hands out.
bool address_is_workers(uint64_t address);

// Whether this process holds the pages, so that it may map over them.
bool address_space_holds(struct span pages);
