#include "client/hostmem/pinned_limits.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/log.h"
#include "os/cgroup.h"

// Reading the limits takes as long as pinning a few hundred KiB.
#define UNCHECKED_BYTES (16 * MIB)
#define CANNOT_PIN "cannot pin %zu MiB of host memory: "

static size_t in_mib(size_t size)
{
    return size / MIB + (size % MIB != 0);
}

bool pinned_memory_has_room(size_t size)
{
    if (size < UNCHECKED_BYTES)
        return true;
    struct cgroup_memory cgroup = cgroup_tightest_memory();
    uint64_t available = machine_available_memory();
    if (cgroup.limit != UINT64_MAX && size > cgroup.limit - cgroup.unreclaimable)
        log_error(CANNOT_PIN "the cgroup's memory limit is %" PRIu64 " MiB, with %" PRIu64
                             " MiB in use; raise %s, or the container's --memory",
                  in_mib(size), cgroup.limit / MIB, cgroup.unreclaimable / MIB, cgroup.file);
    else if (size > available)
        log_error(CANNOT_PIN "the machine has %" PRIu64
                             " MiB available (MemAvailable); free some, or add memory",
                  in_mib(size), available / MIB);
    else
        return true;
    return false;
}

size_t bytes_not_resident(struct span pages)
{
    uint8_t resident[UNCHECKED_BYTES / PAGE_BYTES];
    size_t missing = pages.size;
    for (size_t at = 0; pages.size - at >= UNCHECKED_BYTES &&
                        mincore((void *)(pages.start + at), UNCHECKED_BYTES, resident) == 0;
         at += UNCHECKED_BYTES)
        for (size_t i = 0; i < sizeof resident; i++)
            missing -= (resident[i] & 1) * PAGE_BYTES;
    return missing;
}

static bool blame_limit(size_t size, int resource, const char *name, const char *option)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return false;
    log_error(CANNOT_PIN "%s is %" PRIu64 "; raise it with `ulimit %s`", in_mib(size), name,
              (uint64_t)limit.rlim_cur, option);
    return true;
}

void explain_shared_memory_failure(size_t size)
{
    int cause = errno;
    bool blamed = (cause == EFBIG && blame_limit(size, RLIMIT_FSIZE, "RLIMIT_FSIZE", "-f")) ||
                  (cause == EMFILE && blame_limit(size, RLIMIT_NOFILE, "RLIMIT_NOFILE", "-n")) ||
                  (cause == ENOMEM && blame_limit(size, RLIMIT_AS, "RLIMIT_AS", "-v"));
    if (!blamed)
        log_error(CANNOT_PIN "%s; check the sysctls vm.max_map_count and vm.overcommit_memory",
                  in_mib(size), strerror(cause));
}

void explain_pinning_failure(size_t size)
{
    log_error(CANNOT_PIN "the server's driver has no room for it; run `culvert doctor` on the "
                         "server to see its limits",
              in_mib(size));
}
