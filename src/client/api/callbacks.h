// Functions of the program that the driver calls. The worker knows each only by a number.
#pragma once
#include "client/rpc/call.h"

// The number of a host function that may be called any number of times, as by a graph.
// Zero if memory or threads ran out.
uint64_t callback_for_host_node(CUhostFn function, void *data);

// What a host node's number stands for. False if it is not one of ours.
bool callback_look_up(uint64_t number, CUhostFn *function, void **data);
