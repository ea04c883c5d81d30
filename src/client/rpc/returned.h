// Copies of results that the driver owns, such as names and a node's parameters.
#pragma once
#include "client/rpc/call.h"

// Stores one result of a handle, with `spare` bytes after it. The copy stays valid until that slot
// of that handle needs more room. NULL if memory ran out.
void *returned_store(uint64_t owner, unsigned slot, const void *bytes, size_t size, size_t spare);

void returned_drop(uint64_t owner);

// Keeps the reply's next blob; NULL if it is absent.
void *take_returned(struct call *call, uint64_t owner, unsigned slot);
