#include "nvml/worker/pids.h"

#include <unistd.h>

#include "os/process.h"
#include "protocol/quota_view.h"
#include "protocol/roster.h"

static struct roster_entry viewer; // the client
static unsigned server_depth;

void pids_prepare(void)
{
    server_depth = pid_depth_of(getpid()).depth;
    roster_make_read_only(WORKER_ROSTER_FD);
}

void pids_open(void)
{
    roster_find(WORKER_ROSTER_FD, getpid(), &viewer);
}

// Under a limit, the GPU holds only the processes that count against it.
static bool is_in_view(const struct roster_entry *entry)
{
    if (entry->tenant != viewer.tenant)
        return viewer.is_operator && !gpu_is_limited();
    if (own_account->memory.gpu_limit)
        return entry->client == viewer.client && entry->realm == viewer.realm;
    return !own_account->memory.token_limit || entry->token == viewer.token;
}

bool pid_for_client(unsigned *pid)
{
    struct roster_entry entry = {.client = (pid_t)*pid};
    roster_find(WORKER_ROSTER_FD, (pid_t)*pid, &entry);
    if (!is_in_view(&entry))
        return false;
    if (viewer.realm) {
        *pid = (unsigned)entry.client;
        return entry.client && entry.realm == viewer.realm;
    }
    pid_t process = entry.realm ? entry.worker : entry.client;
    if (!viewer.client || !process)
        return false;
    if (viewer.place.depth == server_depth) { // so the client sees all that the server sees
        *pid = (unsigned)process;
        return true;
    }
    // A confined worker cannot look up a process that is no client, and leaves it out.
    struct pid_depth place = entry.worker ? entry.place : pid_depth_of(process);
    *pid = place.own_id;
    return place.depth && (process == viewer.client ||
                           (place.innermost && place.innermost == viewer.place.innermost));
}
