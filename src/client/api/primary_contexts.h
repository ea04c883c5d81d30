#pragma once
#include "protocol/cuda_api.h"

// Reads the state of a primary context again. `change` counts references that green contexts hold.
void primary_context_refresh(CUdevice device, int change);
