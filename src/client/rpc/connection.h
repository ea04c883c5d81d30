// The connection to this process's worker.
#pragma once
#include <linux/futex.h>
#include <stdbool.h>

#include "protocol/memory_commands.h"
#include "protocol/private_calls.h"

struct connection {
    // Until cuInit succeeds, and in a child forked after that, CUDA_ERROR_NOT_INITIALIZED.
    _Atomic CUresult refusal;
    const struct status *status;
    bool shortcuts;             // calls may be deferred and replies remembered
    struct remote_page *remote; // null unless the worker is behind a pair of gateways
    int device_count;
};

extern struct connection connection;

// Connects if need be, without starting CUDA; NULL if there is no server to use.
// The page stays mapped for good.
const struct status *connection_greet(void);

// Connects, and then calls `initialise`, unless an earlier call has. Returns what that one did.
CUresult connection_start(CUresult (*initialise)(void));

CUresult connection_explain_failure(void);

// The error that every call returns now, if any.
static inline CUresult connection_check(void)
{
    CUresult refusal = atomic_load_explicit(&connection.refusal, memory_order_acquire);
    if (refusal)
        return refusal;
    const struct status *status = connection.status;
    return (status->heartbeat & FUTEX_OWNER_DIED) || status->poison ? connection_explain_failure()
                                                                    : CUDA_SUCCESS;
}

// For calls about the thread's own state, which keep working after a failure.
static inline bool connection_started(void)
{
    return connection.refusal != CUDA_ERROR_NOT_INITIALIZED;
}

// Whether the client may answer for the driver about a context's objects.
static inline bool may_shortcut(void)
{
    return connection.shortcuts && !connection_check() && !connection.status->faulted;
}

// Asking an older driver about later attributes would only fill its log with errors.
static inline bool driver_is_after_13_0(void)
{
    return connection.status->driver_version > 13000;
}

bool connection_worker_is_gone(void);

// Makes the loss of the worker sticky, says so once, and returns the error.
CUresult connection_lose(void);

bool connection_send(enum control_kind kind, uint64_t number, int file);

// Sends a copy of the descriptor ahead of the call that names the id. Zero on failure.
file_id connection_send_file(int file);

// Receives what the call just made has exported. The caller keeps other exports out meanwhile.
int connection_receive_file(void);
