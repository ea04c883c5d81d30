// Two ends of a link in one process, joined by socket pairs that misbehave on request.
#pragma once
#include <stdatomic.h>

#include "../unit/unit.h"
#include "base/clock.h"
#include "net/link/format.h"

struct rig {
    struct link *near, *far;

    // Set these before rig_start().
    bool choppy;         // reads and writes are short, or stall
    int64_t ns_per_byte; // that a write on a bulk subflow takes

    // How many more connections meet each fate, at a random byte.
    atomic_int cuts, silences;
    atomic_int latecomers; // lost after the near end's greeting, and adopted by rig_adopt_late()

    atomic_bool unreachable, refused; // dialling fails: for now, or for good
    atomic_bool bulk_unreachable;

    atomic_uint dials[LINK_SUBFLOW_LIMIT];
    _Atomic uint64_t writes[LINK_SUBFLOW_LIMIT], bytes[LINK_SUBFLOW_LIMIT];
};

extern struct rig rig;

void rig_start(int64_t grace_ns, unsigned bulk_subflows);
void rig_start_unequal(struct link_options near, struct link_options far);
void rig_adopt_late(void);

// What the subflow's present connection carries from now on is lost, and so is its closing.
void rig_silence(unsigned subflow);
void rig_cut(unsigned subflow);

// Advances both ends, those that are open, waiting a little.
void rig_step(void);
void rig_run_for(int64_t ns);
#define RUN_UNTIL(condition)                                                                       \
    while (!(condition))                                                                           \
    rig_step()

// Closes one end while the other is advanced, or both.
void rig_close(struct link **end);
void rig_stop(void);

void send_text(struct link *link, const char *text);
void await_text(struct link *link, const char *text);
bool failed_with(const struct link *link, const char *text);
