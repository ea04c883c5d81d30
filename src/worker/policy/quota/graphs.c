// A graph takes memory when it is instantiated, and that of its allocation nodes when it is
// uploaded or launched. The client waits for every launch once any graph allocates.
#include "worker/policy/quota/parts.h"

#define DEVICE_LIMIT 64

static atomic_bool graphs_allocate;
static _Atomic uint64_t reserved[DEVICE_LIMIT]; // for graphs, as last read

static bool current_device(CUdevice *device)
{
    return !native_driver->cuCtxGetDevice(device) && (unsigned)*device < DEVICE_LIMIT;
}

// Returns its growth since the last time.
static int64_t read_reserved(bool trims)
{
    CUdevice device;
    cuuint64_t now = 0;
    struct quiet quiet = quiet_begin();
    bool known = graphs_allocate && current_device(&device);
    if (known && trims)
        native_driver->cuDeviceGraphMemTrim(device);
    known = known && !native_driver->cuDeviceGetGraphMemAttribute(
                         device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &now);
    quiet_end(quiet);
    return known ? (int64_t)(now - atomic_exchange(&reserved[device], now)) : 0;
}

// Trimming an upload that is being judged would let its launch take the memory unjudged.
static _Atomic unsigned open_uploads;

void graphs_trim(void)
{
    if (graphs_allocate && !open_uploads)
        quota_adjust(read_reserved(true));
}

CUresult quota_check_graph_memory(uint64_t size)
{
    CUdevice device;
    struct quota_call change;
    graphs_allocate = true;
    uint64_t least = sub_sat(size, current_device(&device) ? reserved[device] : 0);
    CUresult result = change_begin(&change, least);
    if (!result)
        change_end(&change, 0);
    return result;
}

CUresult quota_check_node(const CUgraphNodeParams *node)
{
    if (quota_check_host())
        return CUDA_ERROR_OUT_OF_MEMORY;
    return node && node->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC
               ? quota_check_graph_memory(node->alloc.bytesize)
               : CUDA_SUCCESS;
}

CUresult quota_read_graph_memory(CUresult result)
{
    quota_adjust(read_reserved(false));
    return result;
}

static size_t stack_size(void)
{
    size_t size = 0;
    struct quiet quiet = quiet_begin();
    if (quota_is_limited())
        native_driver->cuCtxGetLimit(&size, CU_LIMIT_STACK_SIZE);
    quiet_end(quiet);
    return size;
}

// Its kernels can raise the context's stack size, and its parameters may ask for an upload.
CUresult quota_begin_instantiation(struct quota_call *call)
{
    if (quota_check_host())
        return CUDA_ERROR_OUT_OF_MEMORY;
    size_t before = stack_size();
    open_uploads++;
    CUresult result = change_begin_unknown(call, 0);
    call->before = before;
    return result;
}

CUresult quota_admit_instantiation(struct quota_call *call, CUresult result, struct handle made,
                                   CUDA_GRAPH_INSTANTIATE_PARAMS *parameters)
{
    int64_t growth;
    bool is_refused = !change_end_unknown(call, 0, &growth) && made.value;
    if (is_refused)
        result = quota_take_back(made, (uint64_t)growth);
    if (is_refused && call->before && stack_size() > call->before) {
        struct quota_call change;
        struct quiet quiet = quiet_begin();
        change_begin_unknown(&change, 0);
        native_driver->cuCtxSetLimit(CU_LIMIT_STACK_SIZE, call->before);
        change_end_unknown(&change, 0, NULL);
        quiet_end(quiet);
    }
    open_uploads--;
    growth = parameters ? read_reserved(is_refused) : 0;
    quota_adjust(call->probes ? context_grow(-growth) + growth : growth);
    if (is_refused && parameters)
        parameters->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
    return result;
}

// Uploads the graph ahead of the call, to see whether it fits. The second try follows a trim, which
// may also have freed what other graphs left.
CUresult quota_upload(struct quota_call *call, CUgraphExec executable, CUstream stream)
{
    if (serving.is_deferred || !graphs_allocate || !quota_is_limited() ||
        stream_is_capturing(stream))
        return CUDA_SUCCESS;
    for (int try = 0; try < 2; try++) {
        open_uploads++;
        change_begin(call, 0);
        CUresult result = native_driver->cuGraphUpload(executable, stream);
        bool fits = change_end(call, read_reserved(false));
        open_uploads--;
        if (fits || result)
            return result == CUDA_ERROR_OUT_OF_MEMORY ? result : CUDA_SUCCESS;
        struct quiet quiet = quiet_begin();
        native_driver->cuStreamSynchronize(stream);
        quiet_end(quiet);
        quota_adjust(read_reserved(true));
    }
    return quota_refuse(0);
}

CUresult quota_end_graph_launch(struct quota_call *call, CUresult result)
{
    (void)call;
    return serving.is_deferred || !graphs_allocate ? result : quota_read_graph_memory(result);
}
