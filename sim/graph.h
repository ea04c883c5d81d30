// A node depends only on older nodes, so a graph runs in the order in which it was built.
#pragma once
#include "object.h"
#include "work.h"

// A null pointer is the empty set.
struct node_set {
    size_t count;
    CUgraphNode nodes[];
};

struct CUgraphNode_st {
    struct object object;
    size_t index; // in its graph
    struct work *work;
    struct node_set *dependencies;
    void *parameters[PARAMETER_LIMIT]; // handed out by cuGraphKernelNodeGetParams
};

struct CUgraph_st {
    struct object object;
    struct node_set *nodes;
    struct capture *capture; // while it is being recorded
};

extern struct object_kind graph_kind;

size_t node_set_count(const struct node_set *set);
bool node_set_has(const struct node_set *set, CUgraphNode node);
void node_set_add(struct node_set **set, CUgraphNode node);
void node_set_add_all(struct node_set **set, const struct node_set *more);
void node_set_clear(struct node_set **set);

// Takes over the work and the set.
CUgraphNode graph_add(CUgraph graph, struct work *work, struct node_set *dependencies);
