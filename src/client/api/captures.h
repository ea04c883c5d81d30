// What is known of a graph from its capture, until any graph is edited or destroyed.
#pragma once
#include "client/rpc/call.h"

struct captured_graph {
    size_t node_count;
    uint64_t outline; // as its capture's
};

// Takes the state lock.
bool captured_graph_find(CUgraph graph, struct captured_graph *facts);
