#include "cli/doctor/host.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "cli/doctor/findings.h"
#include "os/cgroup.h"
#include "os/futex_counter.h"
#include "os/shared_file.h"
#include "os/thread.h"

#define TRIAL_BYTES (64 * MIB)
#define AMPLE_BYTES (2 * GIB) // what a data loader commonly pins

static rlim_t limit_of(int resource)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    getrlimit(resource, &limit);
    return limit.rlim_cur;
}

static double in_mib(uint64_t bytes)
{
    return (double)bytes / (double)MIB;
}

static void check_shared_memory(void)
{
    static const char check[] = "shared memory";
    static const char raise_size[] = "run `ulimit -f unlimited`, for the server too";
    int file = shared_file_create("culvert-doctor", TRIAL_BYTES);
    void *memory = file < 0 ? NULL : shared_file_map(file, 0, TRIAL_BYTES);
    rlim_t size_limit = limit_of(RLIMIT_FSIZE);
    if (!memory && errno == EFBIG)
        found_failure(check, raise_size, "files are limited to %.1f MiB", in_mib(size_limit));
    else if (!memory)
        found_failure(check, "allow memfd_create and mmap in the container's seccomp profile",
                      "cannot make a sealed memory file: %s", strerror(errno));
    else if (size_limit != RLIM_INFINITY)
        found_warning(check, raise_size,
                      "files, and so pinned allocations, are limited to %.0f MiB",
                      in_mib(size_limit));
    else
        found_ok(check, "sealed memory files work; the size of /dev/shm does not matter");
    if (memory)
        munmap(memory, TRIAL_BYTES);
    if (file >= 0)
        close(file);
}

static void check_addresses(void)
{
    rlim_t limit = limit_of(RLIMIT_AS);
    if (limit == RLIM_INFINITY)
        found_ok("addresses", "no limit on address space");
    else
        found_warning("addresses", "run `ulimit -v unlimited`, for the server too",
                      "address space is limited to %.0f MiB, and culvert reserves terabytes of it",
                      in_mib(limit));
}

static void check_cgroup(void)
{
    struct cgroup_memory memory = cgroup_tightest_memory();
    uint64_t room = memory.limit - memory.unreclaimable;
    if (memory.limit == UINT64_MAX)
        found_ok("cgroup", "no memory limit");
    else if (room >= AMPLE_BYTES)
        found_ok("cgroup", "%.0f MiB can be pinned, of the %.0f MiB in %s", in_mib(room),
                 in_mib(memory.limit), memory.file);
    else
        found_warning("cgroup", "raise it, for example with `docker run --memory`",
                      "only %.0f MiB can be pinned, of the %.0f MiB in %s", in_mib(room),
                      in_mib(memory.limit), memory.file);
}

static void check_memlock(void)
{
    rlim_t limit = limit_of(RLIMIT_MEMLOCK);
    if (limit == RLIM_INFINITY)
        found_ok("memlock", "no limit");
    else
        found_ok("memlock",
                 "%.2f MiB; this binds RDMA, not CUDA's pinned memory (`ulimit -l` raises it)",
                 in_mib(limit));
}

static void check_kernel_release(void)
{
    struct utsname system;
    if (uname(&system) != 0)
        return;
    if (strcasestr(system.release, "microsoft"))
        found_warning("system", "pin less, or raise `memory` in .wslconfig",
                      "WSL (%s), where Windows limits how much memory can be pinned",
                      system.release);
    else
        found_ok("system", "Linux %s, not WSL", system.release);
}

static void check_cores(const char *partner)
{
    if (spinning_pays())
        found_ok("cores", "%u; client and %s poll for each other", usable_cores(), partner);
    else
        found_warning("cores", "for full speed, allow three cores or more and unset CULVERT_SPIN",
                      "%u; client and %s sleep between calls, so waits take longer", usable_cores(),
                      partner);
}

void check_host(bool remote)
{
    if (remote)
        found_ok("limits",
                 "those below are this machine's; `culvert doctor` at the server shows its own");
    else
        check_kernel_release();
    check_cores(remote ? "gateway" : "worker");
    check_shared_memory();
    check_addresses();
    check_cgroup();
    if (!remote)
        check_memlock();
}
