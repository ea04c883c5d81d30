// Pageable memory that graphs copy. An executable graph borrows it until it is destroyed, and each
// launch until it has finished. A plain graph needs it only while a node is set.
#pragma once
#include "client/state/state.h"

// A list; null is an empty one.
struct loan;

CUresult loans_add(struct loan **loans, struct span bytes);
CUresult loans_add_graph(struct loan **loans, CUgraph graph);
void loans_end(struct loan **loans);

// Ends the loans if `result` is an error. Else the graph takes them over, in place of those that it
// had for the node, or with a null one for all. Returns `result`.
CUresult loans_settle(struct loan *loans, CUresult result, CUgraphExec executable,
                      CUgraphNode node);

// These go around a launch. The first returns null if the graph has no loans.
struct loan *loans_begin_launch(CUgraphExec executable, CUresult *error);
void loans_end_launch(struct loan *loans, CUstream stream);

// Ends the loans of launches that are known to have finished.
void loans_retire_launches(void);

void loans_end_context(const struct context *context);

// Held while a registration is made or ended, since its pages cannot be lent in between.
extern pthread_mutex_t registration_lock;
