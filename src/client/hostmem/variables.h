// __managed__ variables. The program gets shared pages at the driver's address for each, which the
// worker has at an alias and keeps equal to the variable.
#pragma once
#include "base/numbers.h"
#include "protocol/cuda_api.h"

// `owner` is its module or library.
CUresult variable_share(struct span variable, uint64_t owner);
