// The policy for turns and the pace of launches, together on a model GPU in simulated time.
#include <stdlib.h>

#include "server/sharing/timeslice_policy.h"
#include "unit.h"
#include "worker/policy/timeslice/load.h"
#include "worker/policy/timeslice/pace.h"

#define STEP_NS (100 * NS_PER_US)
#define TENANT_LIMIT 4
#define QUEUE_LIMIT 4096

struct model_tenant {
    struct contender contender;
    struct pace pace;
    struct load load;
    int64_t kernels[2]; // it launches these two lengths, in runs of `run_length`
    uint64_t run_length;
    bool wants;
    bool waits_for_each;
    int64_t pause; // after each wait
    int64_t idle_until;
    int64_t held;           // at a closed gate
    uint64_t blocked_until; // its work stands still until it has made this many launches
    uint64_t launched;
    uint64_t ended;
    int64_t progress; // of the oldest kernel
    int64_t used;
};

static struct contest contest;
static struct model_tenant tenants[TENANT_LIMIT];
static unsigned tenant_count;
static int64_t now = NS_PER_S;
static int64_t deadline;

static struct model_tenant *add_tenant(unsigned share, int64_t kernel)
{
    struct model_tenant *tenant = &tenants[tenant_count++];
    contest_charge(&contest, now);
    contest_join(&contest, &tenant->contender, now);
    tenant->contender.share = share;
    tenant->contender.contexts = 1;
    tenant->kernels[0] = tenant->kernels[1] = kernel;
    tenant->run_length = 1;
    tenant->wants = true;
    deadline = now;
    return tenant;
}

static unsigned kind_at(const struct model_tenant *tenant, uint64_t launch)
{
    return launch / tenant->run_length % 2;
}

static bool has_launch(const struct model_tenant *tenant)
{
    return tenant->wants && now >= tenant->idle_until &&
           tenant->launched - tenant->ended < (tenant->waits_for_each ? 1 : QUEUE_LIMIT);
}

static void mark(struct model_tenant *tenant)
{
    pace_mark(&tenant->pace, (void *)(uintptr_t)tenant->launched);
}

static void run_worker(struct model_tenant *tenant)
{
    unsigned finished = 0;
    for (const struct pace_batch *batch = tenant->pace.oldest;
         batch && (uintptr_t)batch->mark <= tenant->ended; batch = batch->next)
        finished++;
    if (finished)
        pace_finish(&tenant->pace, finished, now);
    while (has_launch(tenant) && tenant->contender.gate != GATE_CLOSED) {
        struct pace_launch launch = {.kind = kind_at(tenant, tenant->launched)};
        if (!pace_admit(&tenant->pace, &launch, now))
            break;
        tenant->launched++;
        if (pace_add(&tenant->pace, launch))
            mark(tenant);
    }
    if (tenant->pace.open.count)
        mark(tenant);
    bool is_held = has_launch(tenant) && tenant->contender.gate == GATE_CLOSED;
    tenant->held += is_held ? STEP_NS : 0;
    load_note(&tenant->load,
              tenant->pace.oldest ? LOAD_WORKING
              : is_held           ? LOAD_HELD
                                  : LOAD_IDLE,
              tenant->contender.rivals, now);
}

static bool can_run(const struct model_tenant *tenant)
{
    return tenant->ended < tenant->launched && tenant->launched >= tenant->blocked_until;
}

static void run_gpu(void)
{
    unsigned users = 0;
    for (unsigned i = 0; i < tenant_count; i++)
        users += can_run(&tenants[i]);
    for (struct model_tenant *each = tenants; users && each < tenants + tenant_count; each++) {
        if (!can_run(each))
            continue;
        each->progress += STEP_NS / users;
        each->used += STEP_NS / users;
        while (can_run(each) && each->progress >= each->kernels[kind_at(each, each->ended)])
            each->progress -= each->kernels[kind_at(each, each->ended++)];
        if (!can_run(each)) {
            each->used -= each->progress;
            each->progress = 0;
            each->idle_until = now + each->pause;
        }
    }
}

// The manager wakes only when a demand changes, or at the time that the policy named.
static void run_manager(void)
{
    bool waits[TENANT_LIMIT] = {0};
    bool busy[TENANT_LIMIT] = {0};
    bool changed = false;
    for (unsigned i = 0; i < tenant_count; i++) {
        const struct contender *contender = &tenants[i].contender;
        waits[i] = has_launch(&tenants[i]) && contender->gate == GATE_CLOSED;
        busy[i] = tenants[i].pace.oldest && contender->gate <= GATE_OPEN;
        changed |= contender->gate == GATE_SHARED && tenants[i].load.level > contender->load + 100;
        changed |= waits[i] != contender->waits || busy[i] != contender->busy;
    }
    if (!changed && now < deadline)
        return;
    contest_charge(&contest, now);
    for (unsigned i = 0; i < tenant_count; i++) {
        tenants[i].contender.waits = waits[i];
        tenants[i].contender.busy = busy[i];
        tenants[i].contender.has_launched = tenants[i].wants;
        tenants[i].contender.load =
            tenants[i].contender.gate == GATE_FREE ? 0 : (unsigned)tenants[i].load.level;
    }
    deadline = contest_decide(&contest, now);
    unsigned open = 0;
    for (unsigned i = 0; i < tenant_count; i++)
        open += tenants[i].contender.gate == GATE_OPEN;
    EXPECT(open <= 1 && deadline > now);
}

static void run_for(int64_t length)
{
    for (unsigned i = 0; i < tenant_count; i++)
        tenants[i].used = tenants[i].held = 0;
    for (int64_t end = now + length; now < end; now += STEP_NS) {
        for (unsigned i = 0; i < tenant_count; i++)
            run_worker(&tenants[i]);
        run_manager();
        run_gpu();
    }
}

static void start_again(void)
{
    for (unsigned i = 0; i < tenant_count; i++)
        pace_forget(&tenants[i].pace);
    memset(tenants, 0, sizeof tenants);
    contest = (struct contest){0};
    tenant_count = 0;
}

static int64_t random_kernel(void)
{
    static const int64_t lengths[] = {STEP_NS, NS_PER_MS, 10 * NS_PER_MS, 100 * NS_PER_MS};
    return lengths[random_below(&dice, COUNT_OF(lengths))];
}

PROPERTY(busy_tenants_get_their_shares_over_ten_seconds)
{
    for (int round = 0; round < 8; round++, start_again()) {
        unsigned shares = 0;
        for (uint64_t count = 2 + random_below(&dice, TENANT_LIMIT - 1); count--;) {
            struct model_tenant *tenant = add_tenant(1 + random_below(&dice, 5), random_kernel());
            tenant->kernels[1] = random_kernel();
            tenant->run_length = 1 + random_size(&dice, 10);
            tenant->waits_for_each = random_below(&dice, 3) == 0;
            shares += tenant->contender.share;
        }
        run_for(10 * NS_PER_S);
        int64_t total = 0;
        for (unsigned i = 0; i < tenant_count; i++) {
            int64_t due = 10 * NS_PER_S * tenants[i].contender.share / shares;
            EXPECT(llabs(tenants[i].used - due) < 300 * NS_PER_MS);
            EXPECT(tenants[i].contender.gate == GATE_FREE ||
                   llabs(tenants[i].used - tenants[i].contender.charged) < 200 * NS_PER_MS);
            total += tenants[i].used;
        }
        EXPECT(total > 9700 * NS_PER_MS);
    }
}

TEST(a_tenant_alone_is_free_and_needs_no_timer)
{
    struct model_tenant *first = add_tenant(1, NS_PER_MS);
    run_for(NS_PER_MS);
    EXPECT(first->contender.gate == GATE_FREE && deadline == NEVER);
    struct model_tenant *second = add_tenant(100, NS_PER_MS);
    run_for(NS_PER_S);
    EXPECT(first->contender.gate != GATE_FREE && second->used > first->used);
    second->wants = false;
    run_for(CONTEST_LINGER_NS + NS_PER_S);
    EXPECT(first->contender.gate == GATE_FREE && deadline == NEVER);
    second->wants = true;
    run_for(NS_PER_S);
    EXPECT(second->used > first->used);
    contest_leave(&contest, &second->contender);
    EXPECT(contest_decide(&contest, now) == NEVER && first->contender.gate == GATE_FREE);
}

PROPERTY(an_idle_tenant_gives_way_and_earns_nothing)
{
    struct model_tenant *busy = add_tenant(1, NS_PER_MS);
    struct model_tenant *idle = add_tenant(3, NS_PER_MS);
    run_for(NS_PER_S + (int64_t)random_below(&dice, NS_PER_S));
    idle->wants = false;
    int64_t pause = NS_PER_S + (int64_t)random_below(&dice, 20 * NS_PER_S);
    run_for(pause);
    EXPECT(busy->used > pause - 10 * NS_PER_MS);
    idle->wants = true;
    run_for(NS_PER_S);
    EXPECT(llabs(busy->used - NS_PER_S / 4) < 2 * TURN_NS);
}

PROPERTY(a_light_tenant_never_waits_for_a_turn)
{
    for (int round = 0; round < 8; round++, start_again()) {
        for (uint64_t busy = random_below(&dice, 3); busy--;)
            add_tenant(1 + random_below(&dice, 5), random_kernel());
        unsigned first = tenant_count;
        while (tenant_count < TENANT_LIMIT) {
            struct model_tenant *light = add_tenant(1 + random_below(&dice, 5), STEP_NS);
            light->waits_for_each = true;
            light->pause = 5 * STEP_NS;
        }
        run_for(NS_PER_S);
        for (unsigned i = first; i < TENANT_LIMIT; i++)
            EXPECT(tenants[i].held <= STEP_NS && tenants[i].used > 50 * NS_PER_MS);
    }
}

PROPERTY(a_tenant_that_becomes_light_stops_waiting_for_turns)
{
    for (int round = 0; round < 8; round++, start_again()) {
        add_tenant(2 + random_below(&dice, 100), random_kernel());
        struct model_tenant *light = add_tenant(1, STEP_NS);
        run_for(NS_PER_S);
        EXPECT(light->held > 0);
        light->waits_for_each = true;
        light->pause = 10 * STEP_NS;
        run_for(20 * NS_PER_S);
        run_for(NS_PER_S);
        EXPECT(light->held == 0 && light->used > 50 * NS_PER_MS);
    }
}

TEST(equal_tenants_are_left_to_the_driver_unless_one_has_more_contexts)
{
    struct model_tenant *first = add_tenant(2, NS_PER_MS);
    struct model_tenant *second = add_tenant(2, NS_PER_MS);
    run_for(NS_PER_S);
    EXPECT(first->contender.gate == GATE_FREE && second->contender.gate == GATE_FREE);
    first->contender.contexts = 2;
    first->contender.load = second->contender.load = FULL_LOAD;
    contest_decide(&contest, now);
    EXPECT(first->contender.gate == GATE_SHARED && second->contender.gate == GATE_SHARED);
    first->contender.load = 2 * FULL_LOAD;
    contest_decide(&contest, now);
    EXPECT(first->contender.takes_turns && second->contender.takes_turns);
}

TEST(debt_outlasts_a_pause)
{
    struct model_tenant *debtor = add_tenant(1, NS_PER_MS);
    struct model_tenant *other = add_tenant(2, NS_PER_MS);
    debtor->kernels[0] = debtor->kernels[1] = 240 * NS_PER_MS;
    debtor->waits_for_each = true;
    while (!debtor->launched)
        run_for(STEP_NS);
    debtor->wants = false;
    run_for(NS_PER_S);
    debtor->wants = true;
    run_for(200 * NS_PER_MS);
    EXPECT(debtor->used == 0 && other->used > 190 * NS_PER_MS);
    run_for(400 * NS_PER_MS);
    EXPECT(debtor->used > 0);
}

PROPERTY(work_that_waits_for_a_later_launch_ends_and_stalls_nobody)
{
    struct model_tenant *stuck = add_tenant(1, STEP_NS);
    struct model_tenant *other = add_tenant(1 + random_size(&dice, 13), NS_PER_MS);
    stuck->blocked_until = 100 + random_below(&dice, 1000);
    run_for(20 * NS_PER_S);
    EXPECT(stuck->ended > 0 && other->used > 18 * NS_PER_S);
}

TEST(the_smallest_share_still_gets_turns)
{
    struct model_tenant *small = add_tenant(1, 100 * NS_PER_MS);
    add_tenant(10000, NS_PER_MS);
    run_for(NS_PER_S);
    run_for(WAIT_LIMIT_NS + NS_PER_S);
    EXPECT(small->used > 0 && small->used <= 300 * NS_PER_MS);
}

// As when a contest begins during a capture, which forbids marks.
TEST(work_that_cannot_be_marked_holds_launches_for_a_while_only)
{
    static struct pace pace = {.has_unknown_work = true};
    struct pace_launch launch = {0};
    EXPECT(!pace_admit(&pace, &launch, PACE_STALL_NS / 2));
    EXPECT(pace_admit(&pace, &launch, PACE_STALL_NS));
}
