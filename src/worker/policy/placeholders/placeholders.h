// A client that queues the end of a capture, or says which node came last, needs a handle before
// the driver has given one. It makes up a *placeholder*, and a queued call binds that to the
// driver's handle. From then on the client sees only the placeholder, and the rest of the worker
// only the driver's handle.
#pragma once
#include <stdbool.h>

#include "protocol/private_calls.h"

// False if it is no placeholder, or there is no memory.
bool placeholder_bind(uint64_t placeholder, void *handle);

// Each changes an array of graphs or nodes in place. It may be null.
void placeholders_resolve(const void *handles, size_t count);
void placeholders_restore(void *handles, size_t count);

// For the handles inside structs, and in the driver's own array.
CUresult placeholders_resolve_child(CUgraphNodeParams *node);
void placeholders_restore_child(CUgraphNodeParams *node);
CUresult placeholders_restore_verdict(CUresult result, CUgraphExecUpdateResultInfo *verdict);
CUresult placeholders_restore_culprit(CUresult result, CUDA_GRAPH_INSTANTIATE_PARAMS *parameters);
CUresult placeholders_restore_last_nodes(CUresult result, const CUgraphNode **nodes,
                                         const size_t *count);
