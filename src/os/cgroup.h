// The limits that this process's cgroup and its ancestors set. UINT64_MAX means none.
#pragma once
#include <stdint.h>

struct cgroup_memory {
    uint64_t limit;
    uint64_t unreclaimable; // in use, less the file cache
    char file[512];         // where the limit is set
};

// The level of the hierarchy with the least room left.
struct cgroup_memory cgroup_tightest_memory(void);

// What the kernel could give without swapping, whatever the cgroup allows. UINT64_MAX if unknown.
uint64_t machine_available_memory(void);

// All that this process and its children could have: the machine's, or less in a cgroup.
uint64_t machine_memory_limit(void);
uint64_t machine_thread_limit(void);

// Whole cores.
uint64_t cgroup_core_quota(void);
