// The worker's half of each codec that api/ names. A failure is left in the request's reader.
#pragma once
#include "protocol/request.h"
#include "protocol/shapes.h"

CUctxCreateParams *take_context_parameters(struct request *request);

void **take_jit_values(struct request *request, unsigned count, const CUjit_option *options);
void give_jit_values(struct request *request, CUresult result, void **values, unsigned count,
                     const CUjit_option *options);

CUlaunchConfig *take_launch_config(struct request *request);
CUDA_LAUNCH_PARAMS *take_launch_list(struct request *request, unsigned count);

// Sets the kernelParams and extra arrays of a launch or a kernel node.
void take_kernel_arguments(struct request *request, CUfunction function, void ***listed,
                           void ***extra);

CUDA_KERNEL_NODE_PARAMS_v1 *take_kernel_node_v1(struct request *request);
CUDA_KERNEL_NODE_PARAMS *take_kernel_node(struct request *request);
CUDA_MEMCPY3D *take_copy_node(struct request *request);
void give_copy_node(struct request *request, CUresult result, const CUDA_MEMCPY3D *node);
CUDA_HOST_NODE_PARAMS *take_host_node(struct request *request);
CUDA_BATCH_MEM_OP_NODE_PARAMS *take_memory_operation_node(struct request *request);
CUDA_MEM_ALLOC_NODE_PARAMS *take_allocation_node(struct request *request);
void give_allocation_node(struct request *request, CUresult result,
                          const CUDA_MEM_ALLOC_NODE_PARAMS *node);
CUgraphNodeParams *take_any_node(struct request *request);
void give_any_node(struct request *request, CUresult result, const CUgraphNodeParams *node);

// Starts the driver and the first device's primary context, before there is a client.
CUresult contexts_warm_up(void);
