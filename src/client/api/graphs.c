// Executable graphs, which borrow the pageable memory that they copy, and drawings of graphs.
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "client/api/box_copies.h"
#include "client/api/captures.h"
#include "client/api/codecs.h"
#include "client/rpc/reply_cache.h"
#include "client/state/allocations.h"
#include "client/state/contexts.h"
#include "protocol/account_swap.h"
#include "protocol/shapes.h"

#define USUAL_DRAWING_BYTES (64 * KIB)
#define WIDEST_ACCESS_BYTES 16

// Each holds the contexts' clock at its making, plus one, since it may end with any context.
static struct handle_map executables;

static void *now_alive(void)
{
    return (void *)(clocks.scopes[SCOPE_CONTEXT] + 1);
}

static CUresult settle_new(struct loan *loans, CUresult result, const CUgraphExec *executable)
{
    CUgraphExec made = !result && executable ? *executable : NULL;
    state_lock();
    if (made) {
        handle_map_take(&executables, (uintptr_t)made);
        handle_map_put(&executables, (uintptr_t)made, now_alive());
    }
    state_unlock();
    return loans_settle(loans, result, made, NULL);
}

CUresult client_cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, CUgraphNode *culprit,
                                   char *log, size_t log_size)
{
    struct loan *loans = NULL;
    CUresult result = loans_add_graph(&loans, graph);
    if (!result)
        result = rpc_cuGraphInstantiate(executable, graph, culprit, log, log_size);
    return settle_new(loans, result, executable);
}

CUresult client_cuGraphInstantiate_v2(CUgraphExec *executable, CUgraph graph, CUgraphNode *culprit,
                                      char *log, size_t log_size)
{
    struct loan *loans = NULL;
    CUresult result = loans_add_graph(&loans, graph);
    if (!result)
        result = rpc_cuGraphInstantiate_v2(executable, graph, culprit, log, log_size);
    return settle_new(loans, result, executable);
}

// PyTorch waits for the context before each capture, and so right after the last one's
// instantiation.
static CUresult instantiate_and_wait(CUgraphExec *executable, CUgraph graph,
                                     unsigned long long flags)
{
    struct context *context = this_thread.context;
    if (!connection.remote || !may_shortcut() || !context || !context->usable || context->green ||
        this_thread.in_callback)
        return rpc_cuGraphInstantiateWithFlags(executable, graph, flags);
    state_lock();
    moment asked = progress_now();
    state_unlock();
    int has_waited = false;
    CUresult result = rpc_cvInstantiate(executable, graph, flags, &has_waited);
    state_lock();
    if (has_waited)
        progress_note_context(context, asked, NEWS_OF_WAIT);
    state_unlock();
    return result;
}

CUresult client_cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                            unsigned long long flags)
{
    struct loan *loans = NULL;
    CUresult result = loans_add_graph(&loans, graph);
    if (!result)
        result = instantiate_and_wait(executable, graph, flags);
    return settle_new(loans, result, executable);
}

CUresult client_cuGraphInstantiateWithParams(CUgraphExec *executable, CUgraph graph,
                                             CUDA_GRAPH_INSTANTIATE_PARAMS *parameters)
{
    struct loan *loans = NULL;
    CUresult result = loans_add_graph(&loans, graph);
    if (!result)
        result = rpc_cuGraphInstantiateWithParams(executable, graph, parameters);
    return settle_new(loans, result, executable);
}

CUresult client_cuGraphExecUpdate(CUgraphExec executable, CUgraph graph, CUgraphNode *culprit,
                                  CUgraphExecUpdateResult *verdict)
{
    struct loan *loans = NULL;
    CUresult result = loans_add_graph(&loans, graph);
    if (!result)
        result = rpc_cuGraphExecUpdate(executable, graph, culprit, verdict);
    return loans_settle(loans, result, executable, NULL);
}

// Sends the call, which is deferred if the driver has accepted one with the same key before.
static CUresult send_by_precedent(struct call *call, const struct cache_key *key)
{
    state_lock();
    call->may_defer = key && cache_has(key);
    state_unlock();
    CUresult result = call_send(call);
    if (!result && key && !call->may_defer)
        cache_store(key, NULL, 0);
    return result;
}

// An update never changes what decides whether another fits. A graph with an outline copies no
// pageable memory, and so ends the loans.
static CUresult update_by_outline(CUgraphExec executable, CUgraph graph, uint64_t outline,
                                  CUgraphExecUpdateResultInfo *verdict)
{
    struct call call;
    call_begin(&call, CALL_cuGraphExecUpdate_v2);
    put_word(&call.message, (uintptr_t)executable);
    put_word(&call.message, (uintptr_t)graph);
    put_blob(&call.message, verdict, sizeof *verdict);
    state_lock();
    struct cache_key key = cache_key_make(CALL_cuGraphExecUpdate_v2, SCOPE_GRAPH,
                                          (uintptr_t)executable, &outline, sizeof outline);
    state_unlock();
    CUresult result = send_by_precedent(&call, &key);
    if (call.deferred)
        *verdict = (CUgraphExecUpdateResultInfo){.result = CU_GRAPH_EXEC_UPDATE_SUCCESS};
    else
        take_output(&call.reply, verdict, sizeof *verdict);
    return call_end(&call, result);
}

CUresult client_cuGraphExecUpdate_v2(CUgraphExec executable, CUgraph graph,
                                     CUgraphExecUpdateResultInfo *verdict)
{
    struct loan *loans = NULL;
    struct captured_graph facts;
    CUresult result;
    if (verdict && captured_graph_find(graph, &facts) && facts.outline)
        result = update_by_outline(executable, graph, facts.outline, verdict);
    else if (!(result = loans_add_graph(&loans, graph)))
        result = rpc_cuGraphExecUpdate_v2(executable, graph, verdict);
    return loans_settle(loans, result, executable, NULL);
}

CUresult client_cuGraphExecKernelNodeSetParams_v2(CUgraphExec executable, CUgraphNode node,
                                                  const CUDA_KERNEL_NODE_PARAMS *kernel)
{
    if (!kernel || !connection_started())
        return rpc_cuGraphExecKernelNodeSetParams_v2(executable, node, kernel);
    struct call call;
    call_begin(&call, CALL_cuGraphExecKernelNodeSetParams_v2);
    put_word(&call.message, (uintptr_t)executable);
    put_word(&call.message, (uintptr_t)node);
    put_kernel_node(&call, kernel);
    state_lock();
    const struct function *function =
        function_find(kernel->func ? kernel->func : (CUfunction)kernel->kern);
    bool is_settled = function && function_is_settled(function);
    const uint64_t all_but_arguments[] = {(uintptr_t)executable,
                                          (uintptr_t)node,
                                          is_settled ? function_settings(function) : 0,
                                          (uintptr_t)kernel->ctx,
                                          kernel->gridDimX,
                                          kernel->gridDimY,
                                          kernel->gridDimZ,
                                          kernel->blockDimX,
                                          kernel->blockDimY,
                                          kernel->blockDimZ,
                                          kernel->sharedMemBytes,
                                          !kernel->kernelParams,
                                          !kernel->extra,
                                          call.message.size,
                                          clocks.scopes[SCOPE_NODES]};
    struct cache_key key = cache_key_make(call.number, SCOPE_GRAPH, clocks.scopes[SCOPE_FUNCTION],
                                          all_but_arguments, sizeof all_but_arguments);
    state_unlock();
    return call_end(&call, send_by_precedent(&call, is_settled ? &key : NULL));
}

CUresult client_cuGraphExecChildGraphNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                                   CUgraph child)
{
    struct loan *loans = NULL;
    CUresult result = loans_add_graph(&loans, child);
    if (!result)
        result = rpc_cuGraphExecChildGraphNodeSetParams(executable, node, child);
    return loans_settle(loans, result, executable, node);
}

static CUresult borrow_for_copy(struct loan **loans, const CUDA_MEMCPY3D *copy)
{
    return copy && connection_started()
               ? box_prepare(&(CUDA_MEMCPY3D_PEER){COPY_3D_FIELDS(copy)}, loans)
               : CUDA_SUCCESS;
}

// Equal for bytes that the driver treats alike: in one allocation, as well aligned, and within one
// of the pieces that the worker may have mapped there. Zero unless it is device memory of this
// context. Needs the state lock.
static uint64_t place_of(CUmemorytype type, uint64_t start, uint64_t size)
{
    const struct allocation *found = type == CU_MEMORYTYPE_DEVICE ? allocation_find(start) : NULL;
    if (!found || kind_is_host(found->kind) || size > span_end(found->span) - start ||
        !usable_kind(start, size))
        return 0;
    bool is_in_one_piece = start % FRAME_BYTES + size <= FRAME_BYTES;
    return hash_word(hash_word(0, found->serial),
                     is_in_one_piece ? start % WIDEST_ACCESS_BYTES : start) |
           1;
}

// A loop of JAX's moves such a copy along its arrays at every step.
static CUresult update_copy_node(CUgraphExec executable, CUgraphNode node,
                                 const CUDA_MEMCPY3D *copy, CUcontext context)
{
    if (!copy || copy->Height != 1 || copy->Depth != 1 || copy->srcXInBytes || copy->srcY ||
        copy->srcZ || copy->srcLOD || copy->reserved0 || copy->dstXInBytes || copy->dstY ||
        copy->dstZ || copy->dstLOD || copy->reserved1 || !connection_started())
        return rpc_cuGraphExecMemcpyNodeSetParams(executable, node, copy, context);
    struct call call;
    call_begin(&call, CALL_cuGraphExecMemcpyNodeSetParams);
    put_word(&call.message, (uintptr_t)executable);
    put_word(&call.message, (uintptr_t)node);
    put_word(&call.message, (uintptr_t)context);
    put_copy_node(&call, copy);
    state_lock();
    uint64_t to = place_of(copy->dstMemoryType, copy->dstDevice, copy->WidthInBytes);
    uint64_t from = place_of(copy->srcMemoryType, copy->srcDevice, copy->WidthInBytes);
    const uint64_t all_but_offsets[] = {(uintptr_t)executable,
                                        (uintptr_t)node,
                                        (uintptr_t)context,
                                        to,
                                        from,
                                        copy->WidthInBytes,
                                        copy->srcPitch,
                                        copy->srcHeight,
                                        copy->dstPitch,
                                        copy->dstHeight};
    struct cache_key key = cache_key_make(call.number, SCOPE_GRAPH, clocks.scopes[SCOPE_NODES],
                                          all_but_offsets, sizeof all_but_offsets);
    state_unlock();
    CUresult result = send_by_precedent(&call, to && from ? &key : NULL);
    got_copy_node(&call, copy);
    return call_end(&call, result);
}

CUresult client_cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                               const CUDA_MEMCPY3D *copy, CUcontext context)
{
    struct loan *loans = NULL;
    CUresult result = borrow_for_copy(&loans, copy);
    if (!result)
        result = update_copy_node(executable, node, copy, context);
    return loans_settle(loans, result, executable, node);
}

CUresult client_cuGraphExecNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                         CUgraphNodeParams *parameters)
{
    struct loan *loans = NULL;
    CUresult result = CUDA_SUCCESS;
    if (parameters && parameters->type == CU_GRAPH_NODE_TYPE_MEMCPY)
        result = borrow_for_copy(&loans, &parameters->memcpy.copyParams);
    if (parameters && parameters->type == CU_GRAPH_NODE_TYPE_GRAPH)
        result = loans_add_graph(&loans, parameters->graph.graph);
    if (!result)
        result = rpc_cuGraphExecNodeSetParams(executable, node, parameters);
    return loans_settle(loans, result, executable, node);
}

// Its loans end first, since the driver may give its handle to another at once.
CUresult client_cuGraphExecDestroy(CUgraphExec executable)
{
    struct call call;
    call_begin(&call, CALL_cuGraphExecDestroy);
    put_word(&call.message, (uintptr_t)executable);
    if (connection_started() && !this_thread.in_callback)
        loans_settle(NULL, CUDA_SUCCESS, executable, NULL);
    state_lock();
    call.may_defer = executable &&
                     handle_map_take(&executables, (uintptr_t)executable) == now_alive() &&
                     !this_thread.in_callback;
    state_unlock();
    return call_end(&call, call_send(&call));
}

// One that the device can launch is refused while it is running.
static bool relaunches_freely(CUgraphExec executable)
{
    cuuint64_t flags;
    return connection.shortcuts && !graphs_allocate &&
           !rpc_cuGraphExecGetFlags(executable, &flags) &&
           !(flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH);
}

// The driver does a graph's pageable copies before the launch returns, so that one is not deferred.
CUresult client_cuGraphLaunch(CUgraphExec executable, CUstream stream)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    struct call call;
    call_begin(&call, CALL_cuGraphLaunch);
    put_word(&call.message, (uintptr_t)executable);
    put_word(&call.message, (uintptr_t)stream);
    call.stream = stream;
    struct loan *loans = loans_begin_launch(executable, &call.refusal);
    state_lock();
    struct cache_key launched =
        cache_key_make(CALL_cuGraphLaunch, SCOPE_GRAPH, (uintptr_t)executable, "", 0);
    call.may_defer = !graphs_allocate && !loans && cache_has(&launched);
    state_unlock();
    CUresult result = call_send(&call);
    loans_end_launch(loans, stream);
    if (!result && !call.may_defer && !call.may_be_captured && !loans &&
        relaunches_freely(executable))
        cache_store(&launched, NULL, 0);
    return call_end(&call, result);
}

static CUresult draw_from_afar(CUgraph graph, int file, unsigned flags)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t capacity = 0, size = USUAL_DRAWING_BYTES; !result && size > capacity;) {
        char *text = malloc(capacity = size);
        result =
            text ? rpc_cvDrawGraph(graph, flags, text, capacity, &size) : CUDA_ERROR_OUT_OF_MEMORY;
        if (!result && size <= capacity && pwrite(file, text, size, 0) != (ssize_t)size)
            result = CUDA_ERROR_OPERATING_SYSTEM;
        free(text);
    }
    return result;
}

// The worker may not be able to open the program's file, so it writes to shared memory.
CUresult client_cuGraphDebugDotPrint(CUgraph graph, const char *path, unsigned flags)
{
    CUresult result = connection_check();
    if (result || !path)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    int text = memfd_create("culvert-graph", MFD_CLOEXEC);
    result = connection.remote ? draw_from_afar(graph, text, flags)
                               : rpc_cvPrintGraph(graph, connection_send_file(text), flags);
    int file = result ? -1 : open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    ssize_t copied = file < 0 ? -1 : 1;
    while (copied > 0)
        copied = sendfile(file, text, NULL, GIB);
    if (file >= 0)
        close(file);
    if (text >= 0)
        close(text);
    return result || !copied ? result : CUDA_ERROR_OPERATING_SYSTEM;
}
