// Each process shows its use as the length of a read lock on its parent's folder in /proc. The
// kernel drops the lock however the process ends, and there is no file to name or clean up.
#include "ledger.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "hardware.h"

#define PROCESS_STRIDE ((off_t)1 << 36)      // more than a device's size
#define DEVICE_STRIDE (PROCESS_STRIDE << 22) // room for every process id

#define MEMBERS SIM_DEVICE_LIMIT // in the place of one more device

static uint64_t own_use[SIM_DEVICE_LIMIT];

static int shared_folder(void)
{
    static int folder = -1;
    static pid_t opener;
    if (opener != getpid()) {
        opener = getpid();
        char path[32];
        snprintf(path, sizeof path, "/proc/%d", getppid());
        folder = open(path, O_RDONLY | O_CLOEXEC);
    }
    return folder;
}

// A confined worker could not open it later.
__attribute__((constructor)) static void open_early(void)
{
    shared_folder();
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
    off_t owner = lock.l_start - lock.l_start % PROCESS_STRIDE;
    return (uint64_t)lock.l_len + locked_by_others(start, owner) +
           locked_by_others(owner + PROCESS_STRIDE, end);
}

uint64_t ledger_in_use(int physical)
{
    off_t start = physical * DEVICE_STRIDE;
    uint64_t others = locked_by_others(start, start + DEVICE_STRIDE);
    return smaller(SIM_DEVICE_BYTES, own_use[physical] + others);
}

uint64_t ledger_own_use(int physical)
{
    return own_use[physical];
}

bool ledger_charge(int physical, uint64_t bytes)
{
    if (bytes > SIM_DEVICE_BYTES - ledger_in_use(physical))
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
