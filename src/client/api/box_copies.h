#pragma once
#include "client/hostmem/loans.h"
#include "protocol/private_calls.h"

CUresult copy_box(struct box_copy copy, CUstream stream);

// Gives the host sides of a box the worker's addresses. With `loans`, pageable ones are borrowed.
CUresult box_prepare(CUDA_MEMCPY3D_PEER *box, struct loan **loans);
