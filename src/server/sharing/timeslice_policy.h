// Who may launch on one GPU. It reads no clock and touches no worker.
//
// Tenants take turns only if the GPU is short of time, and only those that want more than their
// share; and not even those if the driver's time slices, which are equal for all contexts, divide
// it rightly.
//
// Time in which such a tenant has work on the GPU is taken from its balance, and dealt out by share
// to those that want the GPU at that moment. So debt carries over, and an idle tenant earns
// nothing.
#pragma once
#include "base/clock.h"
#include "protocol/account_timeslice.h"

#define TURN_NS (20 * NS_PER_MS)         // of the smaller share; a larger one's is longer
#define DRAIN_LIMIT_NS (250 * NS_PER_MS) // then the next tenant runs beside the unfinished work
#define WAIT_LIMIT_NS (5 * NS_PER_S)     // then a tenant gets a turn whatever its debt
#define STUCK_WAIT_LIMIT_NS NS_PER_S     // the same, if its work may be waiting for the launch
#define BALANCE_LIMIT_NS (2 * NS_PER_S)
#define CONTEST_LINGER_NS (10 * NS_PER_S) // a tenant that is idle for this long no longer counts

struct contender {
    struct contender *next;

    // The caller sets these between contest_charge and contest_decide.
    unsigned share;
    bool waits;
    bool busy;
    bool has_launched; // lately
    unsigned contexts;
    unsigned load;

    enum gate gate;
    unsigned rivals;
    int64_t charged; // the caller may take it away

    bool takes_turns;
    int64_t balance;
    int64_t last_active;
    int64_t waiting_since;  // or NEVER
    int64_t draining_since; // or NEVER
};

// All zeros is a GPU that nobody uses.
struct contest {
    struct contender *contenders;
    struct contender *holder; // null while the last one's work drains
    int64_t holds_until;      // at least, if it stays active
    int64_t charged_until;
};

void contest_join(struct contest *contest, struct contender *contender, int64_t now);
void contest_leave(struct contest *contest, struct contender *contender);

void contest_charge(struct contest *contest, int64_t now);

// Sets the gates. Returns when to charge and decide again if no demand changes, or NEVER.
int64_t contest_decide(struct contest *contest, int64_t now);
