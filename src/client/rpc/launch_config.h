// A launch's configuration, as launches and occupancy queries send it.
#pragma once
#include "client/rpc/call.h"

#define UNKNOWN_SIZE SIZE_MAX

// The bytes of the value that the driver reads; the rest may be garbage. Unknown for attributes
// that name an event or an address or return something, whose launches always wait.
size_t plain_value_size(CUlaunchAttributeID id);

void put_launch_config(struct call *call, const CUlaunchConfig *config);
