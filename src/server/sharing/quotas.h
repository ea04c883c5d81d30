// Holds tenants, tokens and clients to their GPU memory by NVML's figures, whatever their workers
// claim.
#pragma once

void quotas_step(void);
