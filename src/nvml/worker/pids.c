#include "nvml/worker/pids.h"

#include <unistd.h>

#include "base/pid_namespace.h"
#include "manager/roster.h"

static pid_t viewer;          // the client
static uint64_t viewer_realm; // 0 if it is on this machine
static struct standing viewer_standing;
static unsigned server_depth;

void pids_open(int client_socket)
{
    struct roster_entry own;
    if (roster_find(WORKER_ROSTER_FD, getpid(), &own))
        viewer_realm = own.realm;
    viewer = peer_process(client_socket);
    viewer_standing = standing_of(viewer);
    server_depth = standing_of(getpid()).depth;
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
    struct standing standing = standing_of(process);
    *pid = standing.own_id;
    return standing.depth &&
           (process == viewer ||
            (standing.innermost && standing.innermost == viewer_standing.innermost));
}
