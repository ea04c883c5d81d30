// A graph takes memory when it is instantiated, and that of its allocation nodes when it is
// uploaded or launched. The client waits for every launch once any graph allocates.
#include "worker/quota_parts.h"

#define DEVICE_LIMIT 64

static atomic_bool graphs_allocate;
static _Atomic uint64_t reserved[DEVICE_LIMIT]; // for graphs, as last read

static bool current_device(CUdevice *device)
{
    return !below->cuCtxGetDevice(device) && (unsigned)*device < DEVICE_LIMIT;
}

// Returns its growth since the last time.
static int64_t read_reserved(bool trims)
{
    CUdevice device;
    cuuint64_t now = 0;
    struct aside aside = aside_begin();
    bool known = graphs_allocate && current_device(&device);
    if (known && trims)
        below->cuDeviceGraphMemTrim(device);
    known = known && !below->cuDeviceGetGraphMemAttribute(
                         device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &now);
    aside_end(aside);
    return known ? (int64_t)(now - atomic_exchange(&reserved[device], now)) : 0;
}

// Trimming an upload that is being judged would let its launch take the memory unjudged.
static _Atomic unsigned open_uploads;

void graphs_trim(void)
{
    if (graphs_allocate && !open_uploads)
        quota_adjust(read_reserved(true));
}

CUresult graphs_check_allocation(uint64_t size)
{
    CUdevice device;
    struct change change;
    graphs_allocate = true;
    uint64_t least = less(size, current_device(&device) ? reserved[device] : 0);
    CUresult result = change_begin(&change, least);
    if (!result)
        change_end(&change, 0);
    return result;
}

static CUresult add_allocation(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                               size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *wanted)
{
    CUresult result = wanted ? graphs_check_allocation(wanted->bytesize) : CUDA_SUCCESS;
    return result ? result : below->cuGraphAddMemAllocNode(node, graph, after, count, wanted);
}

static CUresult check_node(const CUgraphNodeParams *wanted)
{
    return wanted && wanted->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC
               ? graphs_check_allocation(wanted->alloc.bytesize)
               : CUDA_SUCCESS;
}

static CUresult add_node_v1(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                            size_t count, CUgraphNodeParams *wanted)
{
    CUresult result = check_node(wanted);
    return result ? result : below->cuGraphAddNode(node, graph, after, count, wanted);
}

static CUresult add_node(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                         const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *wanted)
{
    CUresult result = check_node(wanted);
    return result ? result : below->cuGraphAddNode_v2(node, graph, after, edges, count, wanted);
}

static CUresult destroy(CUgraphExec executable)
{
    struct change change;
    change_begin_unknown(&change, 0);
    CUresult result = below->cuGraphExecDestroy(executable);
    change_end_unknown(&change, 0, NULL);
    return result;
}

// Its kernels can raise the context's stack size.
struct instantiation {
    struct change change;
    size_t stack_size;
};

static struct instantiation instantiation_begin(void)
{
    struct instantiation before = {.stack_size = 0};
    struct aside aside = aside_begin();
    if (quota_is_limited())
        below->cuCtxGetLimit(&before.stack_size, CU_LIMIT_STACK_SIZE);
    aside_end(aside);
    change_begin_unknown(&before.change, 0);
    return before;
}

static CUresult instantiation_end(struct instantiation *before, CUresult result, CUgraphExec *made)
{
    int64_t growth;
    if (change_end_unknown(&before->change, 0, &growth) || result || !made)
        return result;
    size_t stack_size = 0;
    struct aside aside = aside_begin();
    change_begin_unknown(&before->change, 0);
    below->cuGraphExecDestroy(*made);
    below->cuCtxGetLimit(&stack_size, CU_LIMIT_STACK_SIZE);
    if (before->stack_size && stack_size > before->stack_size)
        below->cuCtxSetLimit(CU_LIMIT_STACK_SIZE, before->stack_size);
    change_end_unknown(&before->change, 0, NULL);
    aside_end(aside);
    *made = NULL;
    return quota_refuse((uint64_t)growth);
}

static CUresult instantiate_v1(CUgraphExec *made, CUgraph graph, CUgraphNode *culprit, char *log,
                               size_t log_size)
{
    struct instantiation before = instantiation_begin();
    return instantiation_end(&before,
                             below->cuGraphInstantiate(made, graph, culprit, log, log_size), made);
}

static CUresult instantiate_v2(CUgraphExec *made, CUgraph graph, CUgraphNode *culprit, char *log,
                               size_t log_size)
{
    struct instantiation before = instantiation_begin();
    return instantiation_end(
        &before, below->cuGraphInstantiate_v2(made, graph, culprit, log, log_size), made);
}

static CUresult instantiate(CUgraphExec *made, CUgraph graph, unsigned long long flags)
{
    struct instantiation before = instantiation_begin();
    return instantiation_end(&before, below->cuGraphInstantiateWithFlags(made, graph, flags), made);
}

// The parameters may ask for an upload.
static CUresult instantiate_with(CUgraphExec *made, CUgraph graph,
                                 CUDA_GRAPH_INSTANTIATE_PARAMS *parameters)
{
    open_uploads++;
    struct instantiation before = instantiation_begin();
    CUresult made_it = below->cuGraphInstantiateWithParams(made, graph, parameters);
    CUresult result = instantiation_end(&before, made_it, made);
    open_uploads--;
    int64_t growth = read_reserved(result != made_it);
    quota_adjust(before.change.probes ? context_grow(-growth) + growth : growth);
    if (result != made_it && parameters)
        parameters->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    return result;
}

static CUresult try_upload(CUgraphExec executable, CUstream stream, bool *fits)
{
    struct change change;
    open_uploads++;
    change_begin(&change, 0);
    CUresult result = below->cuGraphUpload(executable, stream);
    *fits = change_end(&change, read_reserved(false));
    open_uploads--;
    return result;
}

// The second try follows a trim, which may also have freed what other graphs left.
static CUresult upload(CUgraphExec executable, CUstream stream)
{
    for (int try = 0; try < 2; try++) {
        bool fits;
        CUresult result = try_upload(executable, stream, &fits);
        if (fits || result)
            return result;
        struct aside aside = aside_begin();
        below->cuStreamSynchronize(stream);
        aside_end(aside);
        quota_adjust(read_reserved(true));
    }
    return quota_refuse(0);
}

static bool is_captured(CUstream stream)
{
    CUstreamCaptureStatus capture;
    struct aside aside = aside_begin();
    bool captured = below->cuStreamIsCapturing(stream, &capture) || capture;
    aside_end(aside);
    return captured;
}

static CUresult launch(CUgraphExec executable, CUstream stream)
{
    if (quota_call_is_deferred || !graphs_allocate)
        return below->cuGraphLaunch(executable, stream);
    if (quota_is_limited() && !is_captured(stream) &&
        upload(executable, stream) == CUDA_ERROR_OUT_OF_MEMORY)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = below->cuGraphLaunch(executable, stream);
    quota_adjust(read_reserved(false));
    return result;
}

static CUresult trim(CUdevice device)
{
    CUresult result = below->cuDeviceGraphMemTrim(device);
    quota_adjust(read_reserved(false));
    return result;
}

void quota_wrap_graphs(struct driver *table)
{
    table->cuGraphAddMemAllocNode = add_allocation;
    table->cuGraphAddNode = add_node_v1;
    table->cuGraphAddNode_v2 = add_node;
    table->cuGraphInstantiate = instantiate_v1;
    table->cuGraphInstantiate_v2 = instantiate_v2;
    table->cuGraphInstantiateWithFlags = instantiate;
    table->cuGraphInstantiateWithParams = instantiate_with;
    table->cuGraphExecDestroy = destroy;
    table->cuGraphUpload = upload;
    table->cuGraphLaunch = launch;
    table->cuDeviceGraphMemTrim = trim;
}
