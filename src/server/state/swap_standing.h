// What the manager keeps about one client for swapping. Times are by clock_ns.
#pragma once
#include "protocol/account_swap.h"

struct swap_standing {
    // Its request for room.
    uint32_t request;
    int64_t asked_at;
    int64_t granted_at; // zero unless it may take room now
    int64_t settled_at; // a shortfall that was measured before this is out of date
    int64_t planned_at; // when others were last ordered out for it
    uint64_t bytes_in;  // its count at the grant
    uint64_t growth;    // of swap, that it needs beyond what was ordered
    bool keeps_turn;    // it asked during its own turn, which does not begin anew for that
    bool is_judged, holds_gpus, awaits_others; // in this step

    uint32_t question; // as this step began, so the answer covers all that the worker did before it

    int64_t turn_began;
    int64_t patience_ns; // after how long without a call it counts as idle

    // The order that it has yet to obey, or obeyed last.
    bool is_leaving, was_idle;
    int leaves_for; // a worker
    int64_t last_sign, refuses_until;
    uint64_t before[SWAP_GPU_LIMIT]; // on each GPU
    uint64_t swapped, host_target;
    uint32_t refusal;

    uint64_t waited_ns, counted_in, counted_out; // what its tenant's counters have of it
};
