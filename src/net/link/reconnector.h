// One subflow's succession of connections: replacing them, greeting on them, and when to redial.
#pragma once
#include "net/link/link_state.h"

// Starts zeroed. All but `offered` belongs to the subflow's thread.
struct line {
    _Atomic(struct transport *) offered;
    struct transport *transport; // or NULL
    bool greeted;                // both greetings have crossed on it
    int64_t connected_at;
    struct greeting ours, theirs;
    size_t ours_written, theirs_read;
    uint64_t peer_generation; // the highest so far
    int64_t dial_at, back_off_ns;
};

// On any thread. It closes an earlier offer that was not taken.
void line_offer(struct line *line, struct transport *transport);

// Replaces the connection with the offered one, if any. `position` is what was received so far.
bool line_take_offer(struct line *line, const struct link_state *link_state, uint64_t position);

// Goes on with the greetings. True once `theirs` is whole, current and, but for its position, sane.
// The connection may be gone afterwards.
bool line_greet(struct line *line, struct link_state *link_state);

// What to poll for until then.
short line_greeting_events(const struct line *line);

// Puts off the next dial, for longer each time until a greeting comes.
void line_back_off(struct line *line, const struct link_state *link_state);

void line_drop(struct line *line);
void line_close(struct line *line);
