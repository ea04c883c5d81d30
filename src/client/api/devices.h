#pragma once
#include "protocol/cuda_api.h"

// Counts the devices, and fetches ahead what programs ask about them.
CUresult devices_survey(int *count);
