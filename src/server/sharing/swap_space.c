#include "server/sharing/swap_space.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "os/cgroup.h"
#include "os/futex_counter.h"
#include "os/thread.h"

#define STEP_BYTES (64 * MIB)
#define HOST_RESERVE_BYTES (256 * MIB)
#define HOST_RESERVE_SHARE 32    // a large machine keeps that part of its memory free instead
#define REFILL_DELAY_NS NS_PER_S // what one worker frees, another is likely to take
#define OFFER_UNITS 8            // at a time, so that an order never waits long
#define OFFER_IDLE_NS (250 * NS_PER_MS)

static char *reserve;
static _Atomic uint64_t reserve_wanted;
static _Atomic uint64_t reserve_lacking; // the part of that which the machine cannot give
static struct futex_counter reserve_changes;

bool swap_space_open(uint64_t size, struct problem *problem)
{
    uint64_t most = sub_sat(machine_memory_limit(), HOST_RESERVE_BYTES);
    if (size > most)
        return problem_set(problem,
                           "--swap asks for %" PRIu64 " MiB, but the server can have only %" PRIu64
                           " MiB of memory; give it less",
                           size / MIB, most / MIB);
    reserve = size ? mmap(NULL, size, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                   : NULL;
    if (reserve == MAP_FAILED)
        return problem_set(problem, "cannot set aside memory for --swap: %s; give it less",
                           strerror(errno));
    madvise(reserve, size, MADV_HUGEPAGE);
    madvise(reserve, size, MADV_DONTDUMP);
    reserve_wanted = swap_size = size;
    return true;
}

static uint64_t host_memory_left(void)
{
    struct cgroup_memory group = cgroup_tightest_memory();
    uint64_t left = min_u64(machine_available_memory(), sub_sat(group.limit, group.unreclaimable));
    return sub_sat(left, max_u64(HOST_RESERVE_BYTES, machine_memory_limit() / HOST_RESERVE_SHARE));
}

static uint64_t reserve_target(void)
{
    return round_down(sub_sat(reserve_wanted, reserve_lacking), PAGE_BYTES);
}

// What is lacking is never promised, or the workers that took it would get somebody killed.
static _Noreturn void *keep_reserve(void *unused)
{
    (void)unused;
    uint64_t held = 0;
    for (int64_t refill_at = 0;;) {
        uint64_t seen = counter_read(&reserve_changes);
        bool may_refill = clock_ns() >= refill_at;
        if (may_refill && held <= reserve_target()) {
            reserve_lacking = sub_sat(sub_sat(reserve_wanted, held), host_memory_left());
            if (reserve_lacking)
                log_once(LOG_WARN, "the machine has too little free memory for all of --swap, so "
                                   "less is used for now; free some, or give it less");
        }
        uint64_t target = reserve_target();
        if (held > target) {
            uint64_t step = min_u64(held - target, STEP_BYTES);
            held -= step;
            madvise(reserve + held, step, MADV_DONTNEED);
            refill_at = clock_ns() + REFILL_DELAY_NS;
        } else if (held < target && may_refill) {
            for (uint64_t end = min_u64(held + STEP_BYTES, target); held < end; held += PAGE_BYTES)
                ((volatile char *)reserve)[held] = 0;
        } else if (counter_sleep(&reserve_changes, seen + 1,
                                 held < target || reserve_lacking ? REFILL_DELAY_NS : NEVER)) {
            refill_at = clock_ns() + REFILL_DELAY_NS;
        }
    }
}

uint64_t swap_usable(void)
{
    return sub_sat(swap_size, reserve_lacking);
}

void swap_space_start(void)
{
    if (swap_size && !thread_start("culvert-swap", keep_reserve, NULL))
        log_warn("the server cannot start a thread, so --swap is not set aside; raise `ulimit -u`");
}

static uint64_t used_by(const struct client *client)
{
    return min_u64(client->account->swap.host_used, LARGEST_FIGURE);
}

uint64_t swap_spare_of(const struct client *client)
{
    return sub_sat(used_by(client), client->account->swap.host_needed);
}

uint64_t swap_held_by(const struct client *client)
{
    return min_u64(used_by(client),
                   swap_size ? swap_size + 4 * PIECE_FRAME_LIMIT * FRAME_BYTES : 0);
}

struct swap_space swap_space_now(void)
{
    struct swap_space space = {0};
    for (const struct client *client = clients_first(); client; client = client->next) {
        space.needed += used_by(client) - min_u64(swap_spare_of(client), used_by(client));
        bool grows = client->swap.is_leaving || client->account->swap.host_offered;
        space.taken += max_u64(used_by(client), grows ? client->swap.host_target : 0);
    }
    return space;
}

// A suspension may have gone past the size, and its client must still be able to come back.
uint64_t swap_space_left(uint64_t margin)
{
    struct swap_space space = swap_space_now();
    return sub_sat(max_u64(swap_usable(), space.needed) + margin, space.taken);
}

// Those that are coming back give theirs up last, since it is their copies that are read.
static struct client *next_to_trim(void)
{
    struct client *best = NULL;
    for (struct client *at = clients_first(); at; at = at->next) {
        const struct account_swap *swap = &at->account->swap;
        if (at->swap.is_judged || at->swap.is_leaving ||
            (!swap_spare_of(at) && !at->swap.granted_at))
            continue;
        if (!best || best->swap.granted_at > at->swap.granted_at ||
            (best->swap.granted_at == at->swap.granted_at &&
             swap->last_use < best->account->swap.last_use))
            best = at;
    }
    return best;
}

static void allow(struct client *client, uint64_t bytes)
{
    client->swap.is_judged = true;
    if (atomic_exchange(&client->account->swap.host_allowed, bytes) != bytes &&
        bytes < used_by(client))
        suspension_wake(&client->account->suspension);
}

static uint64_t lacking_for_all_of(const struct client *client)
{
    const struct account_swap *swap = &client->account->swap;
    return sub_sat(movable_bytes(swap) + swapped_bytes(swap), used_by(client));
}

// The kernel takes longer to clear new pages than the bus takes to fill them.
void swap_space_offer(int64_t now)
{
    uint64_t left = sub_sat(swap_usable(), swap_space_now().taken);
    for (struct client *client = clients_first(); client; client = client->next) {
        struct account_swap *swap = &client->account->swap;
        uint64_t unit = offer_unit(swap);
        if (!unit || left < unit || swap->host_offered || client->swap.is_leaving ||
            client->account->suspension.state != STATE_RUNNING)
            continue;
        loop_wake_by(now + OFFER_IDLE_NS);
        uint64_t lacking = (lacking_for_all_of(client) + unit - 1) / unit;
        uint64_t bytes = min_u64(min_u64(lacking, left / unit), OFFER_UNITS) * unit;
        if (bytes && !swap->uses_open && swap->last_use < now - OFFER_IDLE_NS) {
            client->swap.host_target = used_by(client) + bytes;
            swap->host_offered = bytes;
            suspension_wake(&client->account->suspension);
            return;
        }
    }
}

void swap_space_step(void)
{
    struct swap_space space = swap_space_now();
    uint64_t growth = 0;
    for (struct client *client = clients_first(); client; client = client->next) {
        growth += client->swap.granted_at ? client->swap.growth : 0;
        client->swap.is_judged = false;
    }
    uint64_t excess = sub_sat(space.taken + growth, max_u64(swap_usable(), space.needed));
    for (struct client *client; excess && (client = next_to_trim());) {
        uint64_t part = client->swap.granted_at ? excess : min_u64(excess, swap_spare_of(client));
        allow(client, sub_sat(used_by(client), part));
        excess -= part;
    }
    for (struct client *client = clients_first(); client; client = client->next)
        if (!client->swap.is_judged)
            allow(client, UINT64_MAX);
    uint64_t wanted = sub_sat(swap_size, space.taken + growth);
    if (atomic_exchange(&reserve_wanted, wanted) != wanted)
        counter_bump(&reserve_changes);
}
