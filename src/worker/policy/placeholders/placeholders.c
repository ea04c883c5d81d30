#include "worker/policy/placeholders/placeholders.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/handle_map.h"

// The two are each other's inverse. A pair outlives its object, until another placeholder is bound
// to that address; meanwhile it only gives the next object there another name.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_map handles_by_placeholder;
static struct handle_map placeholders_by_handle;
static atomic_bool any_is_bound;
static pthread_key_t last_nodes_key; // each thread's copy of the driver's array

bool placeholder_bind(uint64_t placeholder, void *handle)
{
    pthread_mutex_lock(&lock);
    if (!any_is_bound)
        any_is_bound = !pthread_key_create(&last_nodes_key, free);
    bool is_new = any_is_bound && handle && placeholder >= FIRST_PLACEHOLDER &&
                  !handle_map_get(&handles_by_placeholder, placeholder);
    void *old = is_new ? handle_map_take(&placeholders_by_handle, (uintptr_t)handle) : NULL;
    if (old)
        handle_map_take(&handles_by_placeholder, (uintptr_t)old);
    bool is_bound = is_new && handle_map_put(&handles_by_placeholder, placeholder, handle) &&
                    handle_map_put(&placeholders_by_handle, (uintptr_t)handle, (void *)placeholder);
    pthread_mutex_unlock(&lock);
    return is_bound;
}

static void translate(const struct handle_map *map, void **handles, size_t count)
{
    if (!any_is_bound || !handles)
        return;
    pthread_mutex_lock(&lock);
    for (void **at = handles; at < handles + count; at++)
        *at = *at ? handle_map_get(map, (uintptr_t)*at) ?: *at : NULL;
    pthread_mutex_unlock(&lock);
}

// An input is part of the worker's own copy of the request.
void placeholders_resolve(const void *handles, size_t count)
{
    translate(&handles_by_placeholder, (void **)handles, count);
}

void placeholders_restore(void *handles, size_t count)
{
    translate(&placeholders_by_handle, handles, count);
}

CUresult placeholders_resolve_child(CUgraphNodeParams *node)
{
    if (node && node->type == CU_GRAPH_NODE_TYPE_GRAPH)
        placeholders_resolve(&node->graph.graph, 1);
    return CUDA_SUCCESS;
}

void placeholders_restore_child(CUgraphNodeParams *node)
{
    if (node && node->type == CU_GRAPH_NODE_TYPE_GRAPH)
        placeholders_restore(&node->graph.graph, 1);
}

CUresult placeholders_restore_verdict(CUresult result, CUgraphExecUpdateResultInfo *verdict)
{
    if (verdict) {
        placeholders_restore(&verdict->errorNode, 1);
        placeholders_restore(&verdict->errorFromNode, 1);
    }
    return result;
}

CUresult placeholders_restore_culprit(CUresult result, CUDA_GRAPH_INSTANTIATE_PARAMS *parameters)
{
    if (parameters)
        placeholders_restore(&parameters->hErrNode_out, 1);
    return result;
}

CUresult placeholders_restore_last_nodes(CUresult result, const CUgraphNode **nodes,
                                         const size_t *count)
{
    if (result || !any_is_bound || !nodes || !*nodes || !count || !*count)
        return result;
    free(pthread_getspecific(last_nodes_key));
    CUgraphNode *copy = calloc(*count, sizeof(CUgraphNode));
    pthread_setspecific(last_nodes_key, copy);
    if (!copy)
        return CUDA_ERROR_OUT_OF_MEMORY;
    placeholders_restore(memcpy(copy, *nodes, *count * sizeof(CUgraphNode)), *count);
    *nodes = copy;
    return result;
}
