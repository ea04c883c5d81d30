#include "worker/policy/timeslice/load.h"

#include "base/numbers.h"

#define MEMORY_NS (30 * NS_PER_MS)
#define PAUSE_NS (300 * NS_PER_US) // a program that waits for each launch is back sooner

void load_note(struct load *load, enum load_state state, unsigned rivals, int64_t now)
{
    uint64_t elapsed = load->state == LOAD_HELD ? 0 : now - load->since;
    if (load->state == LOAD_HELD)
        load->burst_began += now - load->since;
    uint64_t late = sub_sat(now - load->burst_began, max_u64(rivals, 1) * DRIVER_SLICE_NS);
    uint64_t wanted = load->state == LOAD_WORKING ? min_u64(elapsed, late) : 0;
    load->level =
        (load->level * MEMORY_NS + (double)wanted * FULL_LOAD) / (double)(MEMORY_NS + elapsed);
    if (load->state != LOAD_IDLE)
        load->burst_paused = now;
    else if (now - load->burst_paused > PAUSE_NS)
        load->burst_began = now;
    load->state = state;
    load->since = now;
}
