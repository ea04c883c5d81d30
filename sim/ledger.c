// Each process shows its use as the length of a read lock on its parent's folder in /proc. The
// kernel drops the lock however the process ends, and there is no file to name or clean up. A test
// can lock more of a process's range, which is then memory that the process does not know of.
#include "ledger.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "hardware.h"

#define PROCESS_STRIDE ((off_t)1 << 36)      // more than a device's size
#define DEVICE_STRIDE (PROCESS_STRIDE << 22) // room for every process id

#define MEMBERS SIM_DEVICE_LIMIT // in the place of one more device

static uint64_t own_use[SIM_DEVICE_LIMIT];

// CULVERT_SIM_MACHINE names a folder instead, for workers that outlive their manager.
static int open_folder(void)
{
    char path[32];
    const char *named = getenv("CULVERT_SIM_MACHINE");
    bool is_manager = strcmp(program_invocation_short_name, "culvert") == 0;
    snprintf(path, sizeof path, "/proc/%d", is_manager ? getpid() : getppid());
    return open(named ? named : path, O_RDONLY | O_CLOEXEC);
}

// For an NVML that a confined worker loads later. A descriptor does not see its own locks.
__attribute__((visibility("default"))) int culvert_sim_spare_folder = -1;

static int borrow_folder(void)
{
    void *driver = dlmopen(LM_ID_BASE, "libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    const int *spare = driver ? dlsym(driver, "culvert_sim_spare_folder") : NULL;
    return spare ? *spare : -1;
}

static int shared_folder(void)
{
    static int folder = -1;
    static pid_t opener;
    if (opener != getpid()) {
        opener = getpid();
        folder = open_folder();
        if (folder < 0)
            folder = borrow_folder();
    }
    return folder;
}

// A confined worker could not open it later.
__attribute__((constructor)) static void open_early(void)
{
    shared_folder();
    culvert_sim_spare_folder = open_folder();
}

static void set_lock(short type, int physical, uint64_t offset, uint64_t bytes)
{
    off_t start = physical * DEVICE_STRIDE + getpid() * PROCESS_STRIDE + (off_t)offset;
    struct flock lock = {.l_type = type, .l_start = start, .l_len = (off_t)bytes};
    if (bytes) // a length of zero would mean all the rest
        fcntl(shared_folder(), F_OFD_SETLK, &lock);
}

// The kernel names any one lock in the range, so the search goes on to both sides of it.
static uint64_t locked_by_others(off_t start, off_t end)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
    if (start >= end || fcntl(shared_folder(), F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK)
        return 0;
    return (uint64_t)lock.l_len + locked_by_others(start, lock.l_start) +
           locked_by_others(lock.l_start + lock.l_len, end);
}

uint64_t ledger_use_of(int physical, unsigned pid)
{
    off_t start = physical * DEVICE_STRIDE + pid * PROCESS_STRIDE;
    return locked_by_others(start, start + PROCESS_STRIDE);
}

uint64_t ledger_in_use(int physical)
{
    off_t start = physical * DEVICE_STRIDE;
    uint64_t others = locked_by_others(start, start + DEVICE_STRIDE);
    return min_u64(sim_device_bytes(), own_use[physical] + others);
}

uint64_t ledger_own_use(int physical)
{
    return own_use[physical];
}

bool ledger_charge(int physical, uint64_t bytes)
{
    if (bytes > sim_device_bytes() - ledger_in_use(physical))
        return false;
    set_lock(F_RDLCK, physical, own_use[physical], bytes);
    own_use[physical] += bytes;
    return true;
}

void ledger_refund(int physical, uint64_t bytes)
{
    own_use[physical] -= bytes;
    set_lock(F_UNLCK, physical, own_use[physical], bytes);
}

void ledger_join(void)
{
    set_lock(F_RDLCK, MEMBERS, 0, 1);
}

static unsigned members_between(off_t start, off_t end, unsigned *pids, unsigned capacity)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
    if (!capacity || start >= end || fcntl(shared_folder(), F_OFD_GETLK, &lock) != 0 ||
        lock.l_type == F_UNLCK)
        return 0;
    pids[0] = (unsigned)(lock.l_start % DEVICE_STRIDE / PROCESS_STRIDE);
    unsigned count = 1 + members_between(start, lock.l_start, pids + 1, capacity - 1);
    return count +
           members_between(lock.l_start + PROCESS_STRIDE, end, pids + count, capacity - count);
}

unsigned ledger_members(unsigned *pids, unsigned capacity)
{
    return members_between(MEMBERS * DEVICE_STRIDE, (MEMBERS + 1) * DEVICE_STRIDE, pids, capacity);
}
