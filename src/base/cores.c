#include "base/cores.h"

#include <sched.h>

#include "base/cgroup.h"
#include "base/numbers.h"

unsigned usable_cores(void)
{
    cpu_set_t allowed;
    uint64_t cores = CPU_SETSIZE; // the call fails only on a machine with more
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        cores = (uint64_t)CPU_COUNT(&allowed);
    return (unsigned)larger(1, smaller(cores, cgroup_core_quota()));
}
