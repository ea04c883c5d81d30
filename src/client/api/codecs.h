// The client's half of each codec that api/ names. A failure is left in the call.
#pragma once
#include "client/rpc/launch_config.h"
#include "client/state/functions.h"
#include "protocol/shapes.h"

void put_context_parameters(struct call *call, const CUctxCreateParams *parameters);

CUresult jit_options_check(unsigned count, const CUjit_option *options, void *const *values);
void put_jit_values(struct call *call, void **values, unsigned count, const CUjit_option *options);
void got_jit_values(struct call *call, void **values, unsigned count, const CUjit_option *options);

// Returns their form. Needs the state lock.
uint64_t put_arguments_of(struct call *call, const struct function *function, void **listed,
                          void **extra);
void put_launch_list(struct call *call, const CUDA_LAUNCH_PARAMS *list, unsigned count);
void put_kernel_arguments(struct call *call, CUfunction function, void **listed, void **extra);

void put_kernel_node_v1(struct call *call, const CUDA_KERNEL_NODE_PARAMS_v1 *node);
void put_kernel_node(struct call *call, const CUDA_KERNEL_NODE_PARAMS *node);
void put_copy_node(struct call *call, const CUDA_MEMCPY3D *node);
void got_copy_node(struct call *call, const CUDA_MEMCPY3D *node);
void put_host_node(struct call *call, const CUDA_HOST_NODE_PARAMS *node);
void put_memory_operation_node(struct call *call, const CUDA_BATCH_MEM_OP_NODE_PARAMS *node);
void put_allocation_node(struct call *call, const CUDA_MEM_ALLOC_NODE_PARAMS *node);
void got_allocation_node(struct call *call, CUDA_MEM_ALLOC_NODE_PARAMS *node);
void put_any_node(struct call *call, const CUgraphNodeParams *node);
void got_any_node(struct call *call, CUgraphNodeParams *node);
