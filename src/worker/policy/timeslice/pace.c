#include "worker/policy/timeslice/pace.h"

#include <stdlib.h>

#include "base/numbers.h"

#define BATCH_NS NS_PER_MS
#define UNKNOWN_COST_NS (2 * NS_PER_MS)
#define LEAST_COST_NS NS_PER_US
#define GREATEST_COST_NS (5 * NS_PER_S)
#define GREATEST_FALL 8 // one quick run of a slow kernel must not let a flood of them in
#define BATCHES_AHEAD 8 // bounds the harm when a kernel turns slow
#define DOUBLING_LIMIT 40

static bool has_room(const struct pace *pace, int64_t now)
{
    int64_t running = pace->oldest ? (int64_t)min_u64(now - pace->since, pace->oldest->cost) : 0;
    return pace->cost - running < PACE_AHEAD_NS && pace->batch_count < BATCHES_AHEAD;
}

static bool take_pass(struct pace *pace, int64_t now)
{
    int64_t expected = pace->oldest && !pace->stalls ? pace->oldest->cost : 0;
    if (!pace->passes && now - pace->since >= PACE_STALL_NS + 2 * expected) {
        pace->passes = (uint64_t)1 << min_u64(pace->stalls++, DOUBLING_LIMIT);
        pace->since = now;
    }
    if (!pace->passes)
        return false;
    pace->passes--;
    return true;
}

bool pace_admit(struct pace *pace, struct pace_launch *launch, int64_t now)
{
    if (!pace->cost && !pace->oldest && !pace->has_unknown_work)
        pace->since = now;
    if ((pace->has_unknown_work || !has_room(pace, now)) && !take_pass(pace, now))
        return false;
    const struct pace_launch *known = &pace->known[launch->kind % PACE_KINDS];
    launch->cost = known->cost && known->kind == launch->kind ? known->cost : UNKNOWN_COST_NS;
    pace->cost += launch->cost;
    return true;
}

bool pace_add(struct pace *pace, struct pace_launch launch)
{
    struct pace_batch *open = &pace->open;
    if (open->count < PACE_BATCH_LAUNCHES)
        open->launches[open->count++] = launch;
    open->cost += launch.cost;
    return open->count == PACE_BATCH_LAUNCHES || open->cost >= BATCH_NS;
}

bool pace_mark(struct pace *pace, void *mark)
{
    struct pace_batch *batch = pace->batch_count < PACE_BATCH_LIMIT ? malloc(sizeof *batch) : NULL;
    if (!batch)
        return false;
    *batch = pace->open;
    batch->mark = mark;
    *(pace->oldest ? &pace->newest->next : &pace->oldest) = batch;
    pace->newest = batch;
    pace->batch_count++;
    pace->open.count = 0;
    pace->open.cost = 0;
    return true;
}

static void learn(struct pace *pace, const struct pace_batch *batch, double error)
{
    for (unsigned i = 0; i < batch->count; i++) {
        struct pace_launch launch = batch->launches[i];
        uint64_t cost =
            max_u64((uint64_t)((double)launch.cost * error), launch.cost / GREATEST_FALL);
        launch.cost = (int64_t)min_u64(max_u64(cost, LEAST_COST_NS), GREATEST_COST_NS);
        pace->known[launch.kind % PACE_KINDS] = launch;
    }
}

static void drop_oldest(struct pace *pace)
{
    struct pace_batch *batch = pace->oldest;
    pace->oldest = batch->next;
    pace->batch_count--;
    pace->cost -= batch->cost;
    free(batch);
}

void pace_finish(struct pace *pace, unsigned count, int64_t now)
{
    int64_t expected = 0;
    const struct pace_batch *batch = pace->oldest;
    for (unsigned i = 0; i < count; i++, batch = batch->next)
        expected += batch->cost;
    for (unsigned i = 0; i < count; i++) {
        if (expected && !pace->has_unknown_work)
            learn(pace, pace->oldest, (double)(now - pace->since) / (double)expected);
        drop_oldest(pace);
    }
    pace->since = now;
    pace->stalls = pace->passes = 0;
    pace->has_unknown_work = false;
}

void pace_forget(struct pace *pace)
{
    while (pace->oldest)
        drop_oldest(pace);
    pace->cost -= pace->open.cost;
    pace->open.count = 0;
    pace->open.cost = 0;
    pace->stalls = pace->passes = 0;
    pace->has_unknown_work = false;
}
