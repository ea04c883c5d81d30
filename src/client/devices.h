// What never changes about the devices.
#pragma once
#include "wire/cuda_api.h"

// Learns the devices' facts ahead of the program, and gives their number.
CUresult devices_survey(int *count);
