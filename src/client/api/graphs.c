// Executable graphs, which borrow the pageable memory that they copy, and drawings of graphs.
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "client/api/box_copies.h"
#include "client/rpc/reply_cache.h"
#include "client/state/allocations.h"
#include "protocol/shapes.h"

#define USUAL_DRAWING_BYTES (64 * KIB)

static CUresult settle_new(struct loan *loans, CUresult result, const CUgraphExec *executable)
{
    return loans_settle(loans, result, result ? NULL : *executable, NULL);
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

CUresult client_cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                            unsigned long long flags)
{
    struct loan *loans = NULL;
    CUresult result = loans_add_graph(&loans, graph);
    if (!result)
        result = rpc_cuGraphInstantiateWithFlags(executable, graph, flags);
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

CUresult client_cuGraphExecUpdate_v2(CUgraphExec executable, CUgraph graph,
                                     CUgraphExecUpdateResultInfo *verdict)
{
    struct loan *loans = NULL;
    CUresult result = loans_add_graph(&loans, graph);
    if (!result)
        result = rpc_cuGraphExecUpdate_v2(executable, graph, verdict);
    return loans_settle(loans, result, executable, NULL);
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

CUresult client_cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node,
                                               const CUDA_MEMCPY3D *copy, CUcontext context)
{
    struct loan *loans = NULL;
    CUresult result = borrow_for_copy(&loans, copy);
    if (!result)
        result = rpc_cuGraphExecMemcpyNodeSetParams(executable, node, copy, context);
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
    if (connection_started() && !this_thread.in_callback)
        loans_settle(NULL, CUDA_SUCCESS, executable, NULL);
    return rpc_cuGraphExecDestroy(executable);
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
