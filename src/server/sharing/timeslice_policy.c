#include "server/sharing/timeslice_policy.h"

#define SHORTEST_TURN_NS (2 * NS_PER_MS)
#define WAITING_TICK_NS (2 * NS_PER_MS)
#define SATURATED_LOAD 900 // the switches between contexts take the rest
#define QUIET_TICK_NS (100 * NS_PER_MS)

#define FOR_EACH(each, contest)                                                                    \
    for (struct contender * (each) = (contest)->contenders; (each); (each) = (each)->next)

void contest_join(struct contest *contest, struct contender *contender, int64_t now)
{
    *contender = (struct contender){.next = contest->contenders,
                                    .share = 1,
                                    .last_active = now,
                                    .waiting_since = NEVER,
                                    .draining_since = NEVER};
    contest->contenders = contender;
}

void contest_leave(struct contest *contest, struct contender *contender)
{
    struct contender **link = &contest->contenders;
    while (*link != contender)
        link = &(*link)->next;
    *link = contender->next;
    if (contest->holder == contender)
        contest->holder = NULL;
}

static bool is_active(const struct contender *contender)
{
    return contender->waits || contender->busy;
}

static bool is_recent(const struct contender *contender, int64_t now)
{
    return now - contender->last_active < CONTEST_LINGER_NS;
}

static bool is_stuck(const struct contender *contender, int64_t now)
{
    return now - contender->draining_since >= DRAIN_LIMIT_NS;
}

static int64_t part_of(int64_t whole, unsigned share, uint64_t all_shares)
{
    return (int64_t)((double)whole * share / (double)all_shares);
}

// Keeps the sum at zero when tenants leave with a balance, so that a newcomer starts level.
static void level_balances(struct contest *contest)
{
    int64_t sum = 0;
    uint64_t shares = 0;
    FOR_EACH (each, contest) {
        if (each->takes_turns) {
            sum += each->balance;
            shares += each->share;
        }
    }
    FOR_EACH (each, contest) {
        int64_t level = each->takes_turns ? each->balance - part_of(sum, each->share, shares) : 0;
        each->balance = level > BALANCE_LIMIT_NS    ? BALANCE_LIMIT_NS
                        : level < -BALANCE_LIMIT_NS ? -BALANCE_LIMIT_NS
                                                    : level;
    }
}

// The driver slices time evenly among those that have work on the GPU at once.
void contest_charge(struct contest *contest, int64_t now)
{
    int64_t elapsed = now - contest->charged_until;
    contest->charged_until = now;
    uint64_t load = 0;
    unsigned users = 0;
    uint64_t shares = 0;
    FOR_EACH (each, contest) {
        load += each->load;
        users += each->busy || (each->waits && each == contest->holder);
        shares += is_active(each) ? each->share : 0;
    }
    FOR_EACH (each, contest) {
        if (is_active(each) || each->gate == GATE_FREE) // the free make no reports
            each->last_active = now;
        if (each->gate == GATE_SHARED)
            each->charged += part_of(elapsed, each->load, max_u64(load, FULL_LOAD));
        if (users && is_active(each))
            each->balance += part_of(elapsed, each->share, shares);
        if (users && (each->busy || (each->waits && each == contest->holder))) {
            each->balance -= elapsed / users;
            each->charged += elapsed / users;
        }
    }
    level_balances(contest);
}

static void note_demands(struct contest *contest, int64_t now)
{
    FOR_EACH (each, contest) {
        bool holds = each == contest->holder;
        if (is_active(each) || each->has_launched)
            each->last_active = now;
        if (!each->waits || holds)
            each->waiting_since = NEVER;
        else if (each->waiting_since == NEVER)
            each->waiting_since = now;
        if (!each->busy)
            each->draining_since = NEVER;
        else if (!holds && each->draining_since == NEVER)
            each->draining_since = now;
    }
}

static bool all_may_run_free(const struct contest *contest, int64_t now)
{
    const struct contender *first = NULL;
    FOR_EACH (each, contest) {
        if (!is_recent(each, now))
            continue;
        if (first && (each->share != first->share || each->contexts > 1 || first->contexts > 1))
            return false;
        first = each;
    }
    return true;
}

// Max-min fairness: one that wants less than its share has all it wants, and the others divide the
// rest. One that ran ahead in its turn stays with those until it has paid.
static void find_those_short_of_time(struct contest *contest, int64_t now)
{
    uint64_t shares = 0;
    uint64_t left = SATURATED_LOAD;
    FOR_EACH (each, contest) {
        each->takes_turns = is_recent(each, now);
        shares += each->takes_turns ? each->share : 0;
    }
    for (bool again = true; again;) {
        again = false;
        FOR_EACH (each, contest) {
            if (!each->takes_turns || each->balance < -TURN_NS ||
                each->load * shares > left * each->share)
                continue;
            each->takes_turns = false;
            shares -= each->share;
            left -= each->load;
            again = true;
        }
    }
}

static uint64_t busy_contexts(const struct contender *contender)
{
    return max_u64(1, (contender->load + FULL_LOAD / 2) / FULL_LOAD);
}

static bool slices_are_fair(const struct contest *contest)
{
    const struct contender *last = NULL;
    FOR_EACH (each, contest) {
        if (each->takes_turns && last &&
            busy_contexts(each) * last->share != busy_contexts(last) * each->share)
            return false;
        last = each->takes_turns ? each : last;
    }
    return true;
}

static void choose_who_takes_turns(struct contest *contest, bool all_run_free, int64_t now)
{
    find_those_short_of_time(contest, now);
    bool needs_turns = !all_run_free && !slices_are_fair(contest);
    uint64_t running = 0;
    FOR_EACH (each, contest) {
        each->takes_turns &= needs_turns;
        bool runs = each->takes_turns ? each == contest->holder : each->load >= FULL_LOAD / 2;
        running += each->rivals = runs ? (unsigned)busy_contexts(each) : 0;
    }
    FOR_EACH (each, contest) {
        each->rivals = (unsigned)(running - each->rivals);
    }
    if (contest->holder && !contest->holder->takes_turns)
        contest->holder = NULL;
}

static double standing(const struct contender *contender)
{
    return (double)contender->balance / contender->share;
}

static bool is_starved(const struct contender *contender, int64_t now)
{
    return now - contender->waiting_since >=
           (is_stuck(contender, now) ? STUCK_WAIT_LIMIT_NS : WAIT_LIMIT_NS);
}

static bool goes_before(const struct contender *a, const struct contender *b, int64_t now)
{
    if (is_starved(a, now) != is_starved(b, now))
        return is_starved(a, now);
    return is_starved(a, now) ? a->waiting_since < b->waiting_since : standing(a) > standing(b);
}

static struct contender *next_in_line(const struct contest *contest, int64_t now)
{
    struct contender *best = NULL;
    FOR_EACH (each, contest) {
        if (each->takes_turns && each->waits && each != contest->holder &&
            (!best || goes_before(each, best, now)))
            best = each;
    }
    return best;
}

static bool must_yield(const struct contest *contest, const struct contender *next, int64_t now)
{
    const struct contender *holder = contest->holder;
    if (!is_active(holder))
        return true;
    // A turn runs from this far behind to this far ahead.
    double lead = (double)TURN_NS / 2 / (double)min_u64(holder->share, next->share);
    return now >= contest->holds_until &&
           (is_starved(next, now) || standing(next) - standing(holder) > lead);
}

static bool others_drain(const struct contest *contest, const struct contender *next, int64_t now)
{
    FOR_EACH (each, contest) {
        if (each != next && each->takes_turns && each->busy && !is_stuck(each, now))
            return true;
    }
    return false;
}

static void pass_turn(struct contest *contest, struct contender *next, int64_t now)
{
    if (contest->holder && must_yield(contest, next, now)) {
        contest->holder = NULL;
        note_demands(contest, now);
    }
    if (contest->holder || others_drain(contest, next, now))
        return;
    contest->holder = next;
    contest->holds_until = now + (is_starved(next, now) ? TURN_NS : SHORTEST_TURN_NS);
    if (!is_stuck(next, now))
        next->draining_since = NEVER;
}

int64_t contest_decide(struct contest *contest, int64_t now)
{
    if (!contest->contenders)
        return NEVER;
    note_demands(contest, now);
    bool all_run_free = all_may_run_free(contest, now);
    choose_who_takes_turns(contest, all_run_free, now);
    struct contender *next = next_in_line(contest, now);
    if (next)
        pass_turn(contest, next, now);
    FOR_EACH (each, contest) {
        if (each->takes_turns)
            each->gate = each == contest->holder ? GATE_OPEN : GATE_CLOSED;
        else // one that has been idle must say when it is back
            each->gate = !is_recent(each, now) ? GATE_CLOSED
                         : all_run_free        ? GATE_FREE
                                               : GATE_SHARED;
    }
    return all_run_free ? NEVER : now + (next ? WAITING_TICK_NS : QUIET_TICK_NS);
}
