// JIT options, and linking, whose logs are written by later calls than the one that names them.
#include <stdlib.h>

#include "base/handle_map.h"
#include "client/api/images.h"
#include "client/rpc/returned.h"

struct link {
    unsigned count;
    CUjit_option *options;
    void **program_values; // which must last as long as the link state, if any is an output
    void *first_values[];  // with the logs' capacities, then room for a working copy
};

static struct handle_map links;

CUresult client_cuLinkCreate_v2(unsigned count, CUjit_option *options, void **values,
                                CUlinkState *state)
{
    size_t kept = options && values ? count : 0;
    struct link *link = malloc(sizeof *link + kept * (2 * sizeof *values + sizeof *options));
    if (!link)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *link = (struct link){(unsigned)kept, (CUjit_option *)(link->first_values + 2 * kept), values};
    for (size_t i = 0; i < kept; i++) {
        link->options[i] = options[i];
        link->first_values[i] = values[i];
    }
    CUresult result = rpc_cuLinkCreate_v2(count, options, values, state);
    if (!result) {
        state_lock();
        if (handle_map_put(&links, (uintptr_t)*state, link))
            link = NULL;
        state_unlock();
    }
    free(link);
    return result;
}

static CUresult fetch_outputs(CUlinkState state, CUresult result)
{
    if (!connection_started())
        return result;
    state_lock();
    struct link *link = handle_map_get(&links, (uintptr_t)state);
    state_unlock();
    if (!link || !link->count)
        return result;
    void **now =
        memcpy(link->first_values + link->count, link->first_values, link->count * sizeof *now);
    rpc_cvLinkOutputs(state, link->count, link->options, now);
    for (unsigned i = 0; i < link->count; i++)
        if (now[i] != link->first_values[i])
            link->program_values[i] = now[i];
    return result;
}

CUresult client_cuLinkAddData_v2(CUlinkState state, CUjitInputType type, void *data, size_t size,
                                 const char *name, unsigned count, CUjit_option *options,
                                 void **values)
{
    // The driver reads PTX up to its terminator, even if the size leaves that out.
    if (type == CU_JIT_INPUT_PTX && data && !memchr(data, 0, size))
        size += strlen((char *)data + size) + 1;
    return fetch_outputs(
        state, rpc_cuLinkAddData_v2(state, type, data, size, name, count, options, values));
}

CUresult client_cuLinkAddFile_v2(CUlinkState state, CUjitInputType type, const char *path,
                                 unsigned count, CUjit_option *options, void **values)
{
    size_t size;
    char *data = path ? read_whole_file(path, &size) : NULL;
    if (!data)
        return path ? CUDA_ERROR_FILE_NOT_FOUND : CUDA_ERROR_INVALID_VALUE;
    CUresult result =
        client_cuLinkAddData_v2(state, type, data, size, path, count, options, values);
    free(data);
    return result;
}

CUresult client_cuLinkComplete(CUlinkState state, void **cubin, size_t *size)
{
    size_t unwanted;
    return fetch_outputs(state, rpc_cuLinkComplete(state, cubin, size ? size : &unwanted));
}

CUresult client_cuLinkDestroy(CUlinkState state)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    state_lock();
    free(handle_map_take(&links, (uintptr_t)state));
    state_unlock();
    returned_drop((uintptr_t)state);
    return rpc_cuLinkDestroy(state);
}
