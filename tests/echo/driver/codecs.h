// For each codec, the function that notes the parameter and writes any outputs in it.
#pragma once
#include "driver/notes.h"
#include "protocol/shapes.h"

void see_context_parameters(const CUctxCreateParams *parameters);

void see_host_function(CUhostFn function, void *data);
void see_stream_callback(CUstreamCallback function, CUstream stream, void *data);
void see_log_callback(CUlogsCallback function, void *data);
void see_notification(CUasyncCallback function, void *data);

void see_rectangle(const CUDA_MEMCPY2D *copy);
void see_box(const CUDA_MEMCPY3D *copy);
void see_peer_box(const CUDA_MEMCPY3D_PEER *copy);

void see_output_path(const char *path);
void see_exported(void *descriptor);
void see_imported(void *descriptor);

void see_listed(void **listed, CUfunction function);
void see_packed(void **extra);
void see_launch_config(const CUlaunchConfig *config);
void see_launch_list(const CUDA_LAUNCH_PARAMS *list, unsigned count);

void see_kernel_node_v1(const CUDA_KERNEL_NODE_PARAMS_v1 *node);
void see_kernel_node(const CUDA_KERNEL_NODE_PARAMS *node);
void see_copy_node(const CUDA_MEMCPY3D *node);
void see_host_node(const CUDA_HOST_NODE_PARAMS *node);
void see_memory_operation_node(const CUDA_BATCH_MEM_OP_NODE_PARAMS *node);
void see_allocation_node(CUDA_MEM_ALLOC_NODE_PARAMS *node);
void see_any_node(CUgraphNodeParams *node);
void see_kernel_node_v1_room(CUDA_KERNEL_NODE_PARAMS_v1 *node);
void see_kernel_node_room(CUDA_KERNEL_NODE_PARAMS *node);
void see_any_node_room(CUgraphNodeParams *node);
void see_host_node_room(CUDA_HOST_NODE_PARAMS *node);
void see_memory_operation_node_room(CUDA_BATCH_MEM_OP_NODE_PARAMS *node);
void see_allocation_node_room(CUDA_MEM_ALLOC_NODE_PARAMS *node);

void see_module_image(const void *image);
void see_library_image(const void *image);
void see_jit_options(const CUjit_option *options, unsigned count);
void see_jit_values(void **values, unsigned count, const CUjit_option *options);

// The contents of a file, with a zero byte after them; NULL if there is none. The caller frees it.
char *read_file(const char *path, size_t *size);
