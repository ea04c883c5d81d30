#pragma once
#include "client/state.h"

// Some graph allocates memory. Such a launch can fail after an earlier one succeeded, so from then
// on no graph launch is deferred.
extern atomic_bool graphs_allocate;

// Counts a graph, or an executable one, if `result` says that one was made. Returns `result`.
CUresult graph_count_new(CUresult result);
