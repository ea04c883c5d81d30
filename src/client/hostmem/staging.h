// Large copies between pageable and device memory, through pinned buffers. The CPU's copy of one
// piece overlaps the GPU's copy of another.
#pragma once
#include "client/state/contexts.h"
#include "protocol/private_calls.h"

// The device range must be valid and the stream must belong to the current context. With no buffer
// to be had, these copy nothing and return CUDA_ERROR_OUT_OF_MEMORY.
CUresult stage_upload(struct linear_copy copy, CUstream stream);
CUresult stage_download(struct linear_copy copy, CUstream stream);

// Needs the state lock. The buffers and events go with the context.
void staging_drop_all(struct context *context);
