// Making and destroying events, mostly without a round trip.
#pragma once
#include "protocol/cuda_api.h"

CUresult event_create(CUevent *handle, unsigned flags);
CUresult event_destroy(CUevent handle);
