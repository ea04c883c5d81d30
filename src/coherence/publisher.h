// Sends changes in an order that keeps a flag behind its data.
//
// Whoever wrote a flag wrote its data first, but a search may pass the data before it is written
// and reach the flag after. So a word that stands out from its neighbours is held back, and the
// search is repeated until it finds no more of them. Runs go at once; held words go last and
// together, the likeliest flags at the end.
//
// Memory that is written without pause never settles. After a few passes only a *lone* word, which
// is unlike both its neighbours, earns another: the ends of runs are data. A counter that is still
// running keeps its earlier value, whose data the pass has seen, until the next search.
//
// All zeros but for `send` is an empty publisher.
#pragma once
#include "base/clock.h"
#include "base/handle_map.h"
#include "coherence/changes.h"

#define PUBLISHED_PIECE_BYTES (256 * KIB)
#define SMALL_RANGE_BYTES MIB // flags are looked for in these all the time

enum rank {
    RANK_RUN,
    RANK_IN_LARGE_RANGE, // for each of these two, a word that changed like a counter is one higher
    RANK_IN_SMALL_RANGE = RANK_IN_LARGE_RANGE + 2,
    RANK_SMALL_DOWNLOAD = RANK_IN_SMALL_RANGE + 2,
    RANK_STREAM_FLAG, // a stream has written it, or waited for it
    RANK_COUNT
};

// When to look for changes that no call asks for. Looking takes a bounded share of the time.
struct pace {
    int64_t began;
    int64_t due;
};

struct findings {
    bool any_word; // that stands out
    bool lone_word;
    bool new_lone_word; // which was not held yet
};

struct publisher {
    void (*send)(const struct change *changes, size_t count);
    struct held *held;
    size_t held_count;
    size_t held_capacity;
    struct handle_map held_blocks; // address -> index + 1
    struct handle_map flags;       // the address of a word -> its rank
    unsigned passes;
    struct findings findings, last_findings; // of this pass, and of the one before
    struct pace paces[2];
    struct change piece[PUBLISHED_PIECE_BYTES / CHANGE_BYTES + 1];
    uint64_t
        earlier_baseline[PUBLISHED_PIECE_BYTES / sizeof(uint64_t) + CHANGE_WORDS]; // of a piece
};

// Words of the span get this rank whenever they change.
void publisher_note_flags(struct publisher *publisher, struct span bytes, enum rank rank);

// Searches a piece, as part of a pass; small ranges should come first. `forced` counts all its
// bytes as changed. Returns how many changes it left in `piece`, some perhaps with empty masks.
size_t publisher_search(struct publisher *publisher, struct replica from, struct span piece,
                        bool is_small, bool forced);

// Ends a pass. Once this returns false, flush.
bool publisher_wants_pass(struct publisher *publisher);
void publisher_flush(struct publisher *publisher);

// These go around a look at the small ranges, or at the large ones.
bool publisher_poll_is_due(struct publisher *publisher, bool is_small);
void publisher_end_poll(struct publisher *publisher, bool is_small);
