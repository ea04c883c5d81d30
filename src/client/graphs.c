// The lives and launches of graphs.
#include "client/graphs.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "client/memo.h"
#include "client/mirrors.h"

#define USUAL_DRAWING_BYTES (64 * KIB)

atomic_bool graphs_allocate;

// Memory lent to graphs is taken back when none is left. Counting too many only delays that.
static _Atomic long live_graphs;

CUresult graph_count_new(CUresult result)
{
    live_graphs += !result;
    return result;
}

static CUresult count_destroyed(CUresult result)
{
    if (!result && --live_graphs == 0 && mirrors_exist())
        mirrors_end_loans();
    return result;
}

CUresult client_cuGraphCreate(CUgraph *graph, unsigned flags)
{
    return graph_count_new(rpc_cuGraphCreate(graph, flags));
}

CUresult client_cuGraphClone(CUgraph *clone, CUgraph graph)
{
    return graph_count_new(rpc_cuGraphClone(clone, graph));
}

CUresult client_cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, CUgraphNode *culprit,
                                   char *log, size_t log_size)
{
    return graph_count_new(rpc_cuGraphInstantiate(executable, graph, culprit, log, log_size));
}

CUresult client_cuGraphInstantiate_v2(CUgraphExec *executable, CUgraph graph, CUgraphNode *culprit,
                                      char *log, size_t log_size)
{
    return graph_count_new(rpc_cuGraphInstantiate_v2(executable, graph, culprit, log, log_size));
}

CUresult client_cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph,
                                            unsigned long long flags)
{
    return graph_count_new(rpc_cuGraphInstantiateWithFlags(executable, graph, flags));
}

CUresult client_cuGraphInstantiateWithParams(CUgraphExec *executable, CUgraph graph,
                                             CUDA_GRAPH_INSTANTIATE_PARAMS *parameters)
{
    return graph_count_new(rpc_cuGraphInstantiateWithParams(executable, graph, parameters));
}

CUresult client_cuGraphDestroy(CUgraph graph)
{
    return count_destroyed(rpc_cuGraphDestroy(graph));
}

CUresult client_cuGraphExecDestroy(CUgraphExec executable)
{
    return count_destroyed(rpc_cuGraphExecDestroy(executable));
}

// One that the device can launch is refused while it is running.
static bool relaunches_freely(CUgraphExec executable)
{
    cuuint64_t flags;
    return connection.shortcuts && !open_captures && !graphs_allocate &&
           !rpc_cuGraphExecGetFlags(executable, &flags) &&
           !(flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH);
}

CUresult client_cuGraphLaunch(CUgraphExec executable, CUstream stream)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    struct call call;
    call_begin(&call, CALL_cuGraphLaunch);
    put_word(&call.message, (uintptr_t)executable);
    put_word(&call.message, (uintptr_t)stream);
    call.stream = stream;
    state_lock();
    struct memo_key launched =
        memo_key_make(CALL_cuGraphLaunch, SCOPE_GRAPH, (uintptr_t)executable, "", 0);
    call.may_defer = !graphs_allocate && memo_has(&launched);
    state_unlock();
    CUresult result = call_send(&call);
    if (!result && !call.may_defer && relaunches_freely(executable))
        memo_store(&launched, NULL, 0);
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
