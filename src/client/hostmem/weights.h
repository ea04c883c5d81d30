// Large uploads to a remote GPU can go by their hash, so that a model's weights cross only once.
#pragma once
#include "protocol/private_calls.h"

// Reads CULVERT_WEIGHT_CACHE, once the connection has started.
void weights_start(void);

// As stage_upload, which it uses for all that is not worth hashing.
CUresult weights_upload(struct linear_copy copy, CUstream stream);
