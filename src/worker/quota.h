// The layer over the driver table that charges the tenant's ledger, and refuses past a quota.
#pragma once
#include <stdbool.h>

// The NVML beside the driver, which is worth loading early only if a limit is in force; else null.
const char *quota_locate_nvml(const char *driver_path);

// Call it right after driver_load.
void quota_install(void);

// Call it when the client has come: what a warm worker holds is nobody's until then.
void quota_begin(void);

// Set for each call. A deferred one is never refused, since that would poison the client.
extern _Thread_local bool quota_call_is_deferred;

// Set while pages that are pinned already are registered at a second address.
extern _Thread_local bool quota_pages_are_charged;
