// Holds tenants to their memory and threads on the host by the kernel's figures, whatever their
// workers claim.
#pragma once

void host_usage_step(void);

// Brings the ledgers' figures up to date, unless they are very recent.
void host_usage_refresh(void);
