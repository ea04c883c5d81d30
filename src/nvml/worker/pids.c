#include "nvml/worker/pids.h"

#include <unistd.h>

#include "os/process.h"
#include "protocol/roster.h"

static pid_t viewer;          // the client
static uint64_t viewer_realm; // 0 if it is on this machine
static struct pid_depth viewer_standing;
static unsigned server_depth;

void pids_prepare(void)
{
    server_depth = pid_depth_of(getpid()).depth;
    roster_make_read_only(WORKER_ROSTER_FD);
}

void pids_open(void)
{
    struct roster_entry own = {0};
    roster_find(WORKER_ROSTER_FD, getpid(), &own);
    viewer_realm = own.realm;
    viewer = own.client;
    viewer_standing = own.place;
}

bool pid_for_client(unsigned *pid)
{
    struct roster_entry entry = {.client = (pid_t)*pid};
    roster_find(WORKER_ROSTER_FD, (pid_t)*pid, &entry);
    if (viewer_realm) {
        *pid = (unsigned)entry.client;
        return entry.client && entry.realm == viewer_realm;
    }
    pid_t process = entry.realm ? entry.worker : entry.client;
    if (!viewer || !process)
        return false;
    if (viewer_standing.depth == server_depth) { // so the client sees all that the server sees
        *pid = (unsigned)process;
        return true;
    }
    // A confined worker cannot look up a process that is no client, and leaves it out.
    struct pid_depth place = entry.worker ? entry.place : pid_depth_of(process);
    *pid = place.own_id;
    return place.depth &&
           (process == viewer || (place.innermost && place.innermost == viewer_standing.innermost));
}
