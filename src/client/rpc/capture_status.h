// What programs ask about a capture while it is open.
#pragma once
#include <stdbool.h>

#include "protocol/private_calls.h"

#define PLACEHOLDERS_PER_CAPTURE (1U << 20)

// The first stands for the capture's graph, and the others for its nodes.
static inline uint64_t placeholder_in(uint64_t capture, unsigned index)
{
    return FIRST_PLACEHOLDER + (capture * PLACEHOLDERS_PER_CAPTURE + index) * sizeof(void *);
}

// Frees what is kept for the placeholders of the graph's nodes, since they are never used again.
void last_nodes_forget(CUgraph graph);

// The outputs of cuStreamGetCaptureInfo, each perhaps null.
struct capture_question {
    CUstreamCaptureStatus *status;
    cuuint64_t *id;
    CUgraph *graph;
    const CUgraphNode **nodes;
    const CUgraphEdgeData **edges;
    size_t *count;
};

// False if the call has to go to the driver as it is.
bool capture_status_answer(CUstream handle, struct capture_question wanted);

// After such a call, replaces the driver's id with the client's. Returns `result`.
CUresult capture_id_translate(CUresult result, const CUstreamCaptureStatus *status, cuuint64_t *id);
