// CULVERT_STATS, CULVERT_TRACE and CULVERT_LOG=trace.
#pragma once
#include "client/rpc/call.h"

// The entry points read this too.
extern bool stats_enabled;

void stats_start(void);

void stats_record(const struct call *call, int64_t began_ns, CUresult result);
void stats_count_staged(size_t bytes);
