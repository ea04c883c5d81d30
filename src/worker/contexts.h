#pragma once
#include "wire/cuda_api.h"

// Makes the context current on this thread, unless it already is.
CUresult context_enter(CUcontext context);

// Starts the driver and the first device's primary context, before there is a client.
CUresult contexts_warm_up(void);
