// What the manager knows of its GPUs, tenants and clients, as far as one inquirer may see it.
#pragma once
#include "protocol/answer.h"
#include "server/state/clients.h"

struct viewer {
    const struct tenant *tenant; // may be NULL for an operator, who then gets no room
    bool is_operator;
    bool only_party; // of the tenant's clients, only those that a server passed on for `party`
    uint64_t party;
};

// Only CUDA clients are ever shown.
bool viewer_sees(const struct viewer *viewer, const struct client *client);

// The caller frees it. NULL if memory is short.
struct answer *view_compose(const struct viewer *viewer, bool with_rows);

// Whether the survey of the GPUs will do for a question that came at `asked`: it is no older, or
// NVML has taken too long. Until then the loop turns again by view_due.
bool view_is_ready(int64_t asked);
int64_t view_due(int64_t asked);
