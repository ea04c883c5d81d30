// What the generated checks call. An admit_ function returns the error with which to refuse, and a
// note_ function records outputs. Neither is given a null struct.
#pragma once
#include "worker/objects/lifetimes.h"
#include "worker/policy/guard/guard.h"

// Logs it unless that was `said`, and returns the error.
CUresult guard_refuse(atomic_flag *said, const char *call, const char *parameter, CUresult error);

// Never zero. Its key is the tenant's and no client sees it, so none can aim at a collision.
uint64_t guard_digest(uint64_t start, const void *bytes, size_t size);
void guard_choose_key(void);

CUresult admit_resources(const CUdevResource *resources, size_t count);
void note_resources(CUresult result, const CUdevResource *resources, size_t count);
CUresult admit_split(CUdevResource *groups, const unsigned *count);
void note_split(CUresult result, const CUdevResource *groups, const unsigned *count);
CUresult admit_remainder(CUdevResource *remainder);
void note_remainder(CUresult result, const CUdevResource *remainder);
CUresult admit_resource_description(const CUDA_RESOURCE_DESC *description);
CUresult admit_array_mappings(const CUarrayMapInfo *mappings, unsigned count);
void note_pointer_attribute(CUresult result, const void *value, CUpointer_attribute attribute);
void note_pointer_attributes(CUresult result, void **values, const CUpointer_attribute *attributes,
                             unsigned count);

// launches.c
CUresult admit_attribute(const CUlaunchAttributeValue *value, CUlaunchAttributeID attribute);
CUresult admit_launch_config(const CUlaunchConfig *config);
CUresult admit_launch_list(const CUDA_LAUNCH_PARAMS *list, unsigned count);

// graphs.c
CUresult admit_kernel_node_v1(const CUDA_KERNEL_NODE_PARAMS_v1 *node);
CUresult admit_kernel_node(const CUDA_KERNEL_NODE_PARAMS *node);
CUresult admit_memory_operation_node(const CUDA_BATCH_MEM_OP_NODE_PARAMS *node);
CUresult admit_any_node(CUgraphNodeParams *node);
CUresult admit_new_node(CUgraphNodeParams *node, const CUgraphNode *made);
CUresult admit_instantiation(CUDA_GRAPH_INSTANTIATE_PARAMS *parameters);
CUresult admit_update(CUgraphExecUpdateResultInfo *info);
void note_kernel_node_v1(CUresult result, const CUDA_KERNEL_NODE_PARAMS_v1 *node);
void note_kernel_node(CUresult result, const CUDA_KERNEL_NODE_PARAMS *node);
void note_memory_operation_node(CUresult result, const CUDA_BATCH_MEM_OP_NODE_PARAMS *node);
void note_allocation_node(CUresult result, const CUDA_MEM_ALLOC_NODE_PARAMS *node);
void note_any_node(CUresult result, const CUgraphNodeParams *node, CUgraphNode handle);
void note_new_node(CUresult result, const CUgraphNodeParams *node, const CUgraphNode *made);
void note_instantiation(CUresult result, const CUDA_GRAPH_INSTANTIATE_PARAMS *parameters);
void note_update(CUresult result, const CUgraphExecUpdateResultInfo *info);
void note_captured_nodes(CUresult result, const CUgraphNode **nodes, const size_t *count,
                         CUstream stream);

// copies.c
CUresult admit_address(uint64_t address, uint64_t size);
CUresult admit_addresses(const CUdeviceptr *addresses, const size_t *sizes, size_t count);
CUresult admit_flat_box(const CUDA_MEMCPY2D *box);
CUresult admit_box(const CUDA_MEMCPY3D *box);
CUresult admit_peer_box(const CUDA_MEMCPY3D_PEER *box);
CUresult admit_box_batch(const CUDA_MEMCPY3D_BATCH_OP *copies, size_t count);
void note_graph_memory(struct span memory);
void note_stream_allocation(CUresult result, const CUdeviceptr *address, size_t size,
                            CUstream stream);

// exports.c
CUresult admit_import(const void *handle, size_t size);
void note_export(const void *handle, size_t size);
