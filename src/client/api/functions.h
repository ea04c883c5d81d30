#pragma once
#include "protocol/cuda_api.h"

// Asks in the way that suits the handle, for the current context.
CUresult function_attribute(CUfunction handle, CUfunction_attribute attribute, int *value);
