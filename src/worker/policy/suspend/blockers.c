#include "worker/policy/suspend/blockers.h"

#include "worker/core/address_space.h"
#include "worker/core/status.h"
#include "worker/objects/variables.h"

static _Atomic uint32_t lasting; // a bit for each

void suspend_block_for_good(enum blocker blocker)
{
    lasting |= 1U << blocker;
}

enum blocker blocker_now(void)
{
    uint32_t standing = lasting | (status->faulted != 0) << BLOCKER_FAULT |
                        (object_counts[HANDLE_ipc_memory] != 0) << BLOCKER_IPC_MEMORY |
                        (object_counts[HANDLE_ipc_event] != 0) << BLOCKER_IPC_EVENT |
                        (object_counts[HANDLE_capture] != 0) << BLOCKER_CAPTURE |
                        variables_exist() << BLOCKER_MANAGED |
                        (bytes_mapped_in_reservations != 0) << BLOCKER_HOST_MAPPING;
    return standing ? __builtin_ctz(standing) : BLOCKER_NONE;
}
