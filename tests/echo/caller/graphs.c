// The parameters of graph nodes, and what a capture tells about its graph.
#include <pthread.h>

#include "caller/cases.h"
#include "caller/makers.h"

#define TURNS 8 // so that each thread has both the longer array and the shorter
#define NODE_TYPES (CU_GRAPH_NODE_TYPE_CONDITIONAL + 1)

CUDA_KERNEL_NODE_PARAMS_v1 *make_kernel_node_v1(void)
{
    CUDA_KERNEL_NODE_PARAMS_v1 *node = NEW(CUDA_KERNEL_NODE_PARAMS_v1);
    node->func = seed_function();
    node->kernelParams = make_listed(node->func);
    node->extra = make_packed();
    return node;
}

CUDA_KERNEL_NODE_PARAMS *make_kernel_node(void)
{
    CUDA_KERNEL_NODE_PARAMS *node = NEW(CUDA_KERNEL_NODE_PARAMS);
    memcpy(node, make_kernel_node_v1(), sizeof(CUDA_KERNEL_NODE_PARAMS_v1));
    if (trial.round % 2) {
        node->kern = (CUkernel)node->func;
        node->func = NULL;
    }
    return node;
}

CUDA_MEMCPY3D *make_copy_node(void)
{
    CUDA_MEMCPY3D *node = NEW(CUDA_MEMCPY3D);
    node->srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    node->srcDevice = seed_address();
    node->dstMemoryType = CU_MEMORYTYPE_ARRAY;
    return node;
}

CUDA_HOST_NODE_PARAMS *make_host_node(void)
{
    CUDA_HOST_NODE_PARAMS *node = NEW(CUDA_HOST_NODE_PARAMS);
    node->fn = make_host_function(node->userData);
    return node;
}

CUDA_BATCH_MEM_OP_NODE_PARAMS *make_memory_operation_node(void)
{
    CUDA_BATCH_MEM_OP_NODE_PARAMS *node = NEW(CUDA_BATCH_MEM_OP_NODE_PARAMS);
    node->count = 1 + trial.round;
    node->paramArray = new_buffer("operations", node->count * sizeof *node->paramArray);
    return node;
}

CUDA_MEM_ALLOC_NODE_PARAMS *make_allocation_node(void)
{
    CUDA_MEM_ALLOC_NODE_PARAMS *node = NEW(CUDA_MEM_ALLOC_NODE_PARAMS);
    node->poolProps = *make_pool_properties();
    node->accessDescCount = trial.round % 4;
    if (node->accessDescCount)
        node->accessDescs = new_buffer("grants", node->accessDescCount * sizeof *node->accessDescs);
    return node;
}

CUgraphNodeParams *make_any_node(void)
{
    CUgraphNodeParams *node = NEW(CUgraphNodeParams);
    node->type = trial.round % NODE_TYPES;
    switch (node->type) {
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL: // these two are refused, so they add kernels' forms
    case CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT:
    case CU_GRAPH_NODE_TYPE_KERNEL:
        node->type = CU_GRAPH_NODE_TYPE_KERNEL;
        memcpy(&node->kernel, make_kernel_node(), sizeof node->kernel);
        break;
    case CU_GRAPH_NODE_TYPE_MEMCPY:
        node->memcpy.copyParams = *make_copy_node();
        break;
    case CU_GRAPH_NODE_TYPE_HOST:
        memcpy(&node->host, make_host_node(), sizeof(CUDA_HOST_NODE_PARAMS));
        break;
    case CU_GRAPH_NODE_TYPE_MEM_ALLOC:
        memcpy(&node->alloc, make_allocation_node(), sizeof node->alloc);
        break;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP:
        memcpy(&node->memOp, make_memory_operation_node(), sizeof node->memOp);
        break;
    case CU_GRAPH_NODE_TYPE_CONDITIONAL:
        node->conditional.size = 1 + seed_below(4);
        break;
    default:
        break;
    }
    return node;
}

// The driver gives back the last host node that it was given.
CUDA_HOST_NODE_PARAMS *make_host_node_room(void)
{
    EXPECT(CUDA_SUCCESS, cuGraphHostNodeSetParams, NULL, make_host_node());
    return NEW(CUDA_HOST_NODE_PARAMS);
}

void show_host_node(CUDA_HOST_NODE_PARAMS *node)
{
    CHECK(node->fn == make_host_function(NULL));
    restore(&node->fn, sizeof node->fn);
}

void show_kernel_node(void *either_version)
{
    CUDA_KERNEL_NODE_PARAMS_v1 *node = either_version;
    for (size_t i = 0; node->kernelParams && i < parameter_count(node->func); i++)
        show_bytes("argument", node->kernelParams[i], parameter_size(i));
    void **extra = node->extra;
    if (extra) {
        size_t at = extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER ? 0 : 2;
        CHECK(extra[2 - at] == CU_LAUNCH_PARAM_BUFFER_SIZE && extra[4] == CU_LAUNCH_PARAM_END);
        show_bytes("packed", extra[at + 1], *(size_t *)extra[3 - at]);
    }
    restore(&node->kernelParams, sizeof node->kernelParams);
    restore(&node->extra, sizeof node->extra);
}

void show_memory_operation_node(CUDA_BATCH_MEM_OP_NODE_PARAMS *node)
{
    show_kept("operations", &node->paramArray, node->count * sizeof *node->paramArray);
}

void show_allocation_node(CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    show_kept("grants", &node->accessDescs, node->accessDescCount * sizeof *node->accessDescs);
}

void show_bodies(CUgraphNodeParams *node)
{
    if (node && node->type == CU_GRAPH_NODE_TYPE_CONDITIONAL)
        show_kept("bodies", &node->conditional.phGraph_out,
                  node->conditional.size * sizeof(CUgraph));
}

CUgraphNodeParams *make_any_node_room(void)
{
    make_host_node_room();
    return NEW(CUgraphNodeParams);
}

void show_any_node(CUgraphNodeParams *node)
{
    if (node->type == CU_GRAPH_NODE_TYPE_KERNEL)
        show_kernel_node(&node->kernel);
    if (node->type == CU_GRAPH_NODE_TYPE_HOST)
        show_host_node((void *)&node->host);
    if (node->type == CU_GRAPH_NODE_TYPE_BATCH_MEM_OP)
        show_memory_operation_node((void *)&node->memOp);
    if (node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC)
        show_allocation_node((void *)&node->alloc);
    show_bodies(node);
}

CLIENT_CASE(external_semaphore_nodes_are_refused)
{
    CUgraphNode added;
    CUgraphNodeParams node = {.type = CU_GRAPH_NODE_TYPE_EXT_SEMAS_SIGNAL};
    EXPECT(CUDA_ERROR_NOT_SUPPORTED, cuGraphAddNode, &added, NULL, NULL, 0, &node);
    node.type = CU_GRAPH_NODE_TYPE_EXT_SEMAS_WAIT;
    EXPECT(CUDA_ERROR_NOT_SUPPORTED, cuGraphNodeSetParams, NULL, &node);
}

CLIENT_CASE(a_recapture_takes_no_callback)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    EXPECT(CUDA_ERROR_NOT_SUPPORTED, cuStreamBeginRecaptureToGraph_ptsz, NULL, mode, NULL,
           seed_pointer(), NULL);
    EXPECT(CUDA_SUCCESS, cuStreamBeginRecaptureToGraph, CU_STREAM_PER_THREAD, mode, seed_pointer(),
           NULL, NULL);
}

struct dependencies {
    const CUgraphNode *nodes;
    size_t count;
};

static void *ask_for_dependencies(void *answer)
{
    struct dependencies *got = answer;
    CUstreamCaptureStatus status;
    cuuint64_t id;
    CUgraph graph;
    trial.script.salt++;
    trial_arm();
    EXPECT(CUDA_SUCCESS, cuStreamGetCaptureInfo_v2, CU_STREAM_PER_THREAD, &status, &id, &graph,
           &got->nodes, &got->count);
    return NULL;
}

CASE(each_thread_keeps_its_own_capture_dependencies)
{
    struct dependencies own = {0};
    struct dependencies others = {0};
    pthread_t other;
    TRY(cuStreamBeginCapture_v2, CU_STREAM_PER_THREAD, CU_STREAM_CAPTURE_MODE_RELAXED);
    for (int turn = 0; turn < TURNS; turn++) {
        ask_for_dependencies(&own);
        CHECK(pthread_create(&other, NULL, ask_for_dependencies, &others) == 0);
        pthread_join(other, NULL);
        show_bytes("dependencies", own.nodes, own.count * sizeof *own.nodes);
    }
}
