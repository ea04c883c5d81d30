// Times the calls that are sent, for CULVERT_STATS, CULVERT_TRACE and CULVERT_LOG=trace.
#pragma once
#include "client/rpc/call.h"

extern bool stats_enabled;

// Makes the entry points count their calls, and look for an observer.
extern atomic_bool entries_are_watched;

void stats_start(void);

void stats_record(const struct call *call, int64_t began_ns, CUresult result);
void stats_count_staged(size_t bytes);
