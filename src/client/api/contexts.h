#pragma once
#include "protocol/cuda_api.h"

// The error that the driver gives for want of a working current context, if any.
CUresult context_check_current(void);
