// The layer over the driver table that charges the tenant's ledger, and refuses past a quota.
#pragma once
#include <stdbool.h>

// Call it right after driver_load. If a limit is in force, it loads the NVML beside the driver.
void quota_install(const char *driver_path);

// Call it when the client has come: what a warm worker holds is nobody's until then.
void quota_begin(void);

// Set for each call. A deferred one is never refused, since that would poison the client.
extern _Thread_local bool quota_call_is_deferred;
