// What the generated trials call: make_NAME for each codec, and whatever calls.txt names.
#pragma once
#include "caller/trial.h"
#include "protocol/shapes.h"

#define COPY_BYTES KIB
CUdeviceptr seed_copy_end(size_t size, unsigned end);
CUdeviceptr *on_device(CUdeviceptr *addresses, size_t count);
CUDA_MEMCPY3D_BATCH_OP *boxes_on_device(CUDA_MEMCPY3D_BATCH_OP *copies, size_t count);
CUDA_MEMCPY2D *make_rectangle(void);
CUDA_MEMCPY3D *make_box(void);
CUDA_MEMCPY3D_PEER *make_peer_box(void);

const char *make_file(const void *contents, size_t size);
const char *make_output_path(void);
void show_output_file(void);
void *make_exported(void);
void show_exported(void *descriptor);
void *make_imported(void);

CUhostFn make_host_function(void *data);
CUstreamCallback make_stream_callback(CUstream stream, void *data);
CUlogsCallback make_log_callback(void *data);

void **make_listed(CUfunction function);
void **make_packed(void);
CUlaunchConfig *make_launch_config(void);
CUDA_LAUNCH_PARAMS *make_launch_list(unsigned count);

CUDA_KERNEL_NODE_PARAMS_v1 *make_kernel_node_v1(void);
CUDA_KERNEL_NODE_PARAMS *make_kernel_node(void);
CUDA_MEMCPY3D *make_copy_node(void);
CUDA_HOST_NODE_PARAMS *make_host_node(void);
CUDA_BATCH_MEM_OP_NODE_PARAMS *make_memory_operation_node(void);
CUDA_MEM_ALLOC_NODE_PARAMS *make_allocation_node(void);
CUgraphNodeParams *make_any_node(void);
CUDA_HOST_NODE_PARAMS *make_host_node_room(void);
#define make_kernel_node_v1_room() NEW(CUDA_KERNEL_NODE_PARAMS_v1)
#define make_kernel_node_room() NEW(CUDA_KERNEL_NODE_PARAMS)
#define make_memory_operation_node_room() NEW(CUDA_BATCH_MEM_OP_NODE_PARAMS)
#define make_allocation_node_room() NEW(CUDA_MEM_ALLOC_NODE_PARAMS)
void show_kernel_node(void *either_version);
void show_host_node(CUDA_HOST_NODE_PARAMS *node);
void show_memory_operation_node(CUDA_BATCH_MEM_OP_NODE_PARAMS *node);
void show_allocation_node(CUDA_MEM_ALLOC_NODE_PARAMS *node);
CUgraphNodeParams *make_any_node_room(void);
void show_any_node(CUgraphNodeParams *node);
void show_bodies(CUgraphNodeParams *node);

CUctxCreateParams *make_context_parameters(void);
CUpointer_attribute seed_pointer_attribute(void);
CUpointer_attribute *make_pointer_attributes(unsigned count);
void **make_rooms(size_t count);
size_t *make_room_sizes(size_t count);
size_t *make_first_uses(size_t count);
CUmemAllocationProp *make_allocation_properties(void);
CUmemPoolProps *make_pool_properties(void);

const void *make_module_image(void);
#define make_library_image() make_module_image()
const char *make_image_path(void);
unsigned seed_jit_count(void);
CUjit_option *make_jit_options(unsigned count);
void **make_jit_values(unsigned count, const CUjit_option *options);
CUlibraryOption *make_library_options(void);
void **make_library_values(void);
