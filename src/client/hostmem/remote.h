// The client's part in using a worker behind gateways; see protocol/memory_commands.h. Where the
// worker is on this machine, these tell nobody anything. Call them without the state lock.
#pragma once
#include "client/rpc/call.h"
#include "client/state/allocations.h"

#define COSTLY_BYTES (256 * MIB) // comparing this much all the time earns a warning

void remote_tell(struct memory_command command);

// From now on the gateways exchange all changes in the memory around the span. Running work may
// look at it at any time if it is `for_kernels`.
void remote_expose(struct span span, bool for_kernels);

// Exposes the allocation of which this is a copy, if it is copy-only.
void remote_expose_allocation(const struct allocation *allocation);

// Exposes the host memory that a call names.
void remote_expose_named(const struct call *call);

// Whether CULVERT_MIRROR says to expose all host memory from the start.
bool remote_is_strict(void);

// Says, once, what a kernel's fault may be due to.
void remote_explain_fault(void);
