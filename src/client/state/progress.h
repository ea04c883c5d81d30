// The one owner of what is outstanding on each stream, and so of what may be called idle.
//
// A clock ticks for each call that may give a stream work. A thread reads the clock before it asks
// the driver; if the driver then says that a stream has finished, so has all that it was given up
// to that reading. A call that waits ticks again when it returns, since another thread's question
// may have overtaken it. Everything here needs the state lock.
#pragma once
#include "client/state/state.h"

// A reading of the clock. Only this module compares them.
typedef struct {
    uint64_t tick;
} moment;

// The work that a stream had been given at some moment. A null context stands for unknown work.
struct position {
    struct context *context;
    struct stream *stream;
    moment at;
};

// Only progress.c uses the fields of these two.
struct stream_progress {
    uint64_t began; // records are reused, so an older position is another stream's
    uint64_t last_work;
    uint64_t last_launch;  // the latest that may run a kernel
    uint64_t finished;     // its work up to here is done
    uint64_t small_upload; // all that was outstanding after this tick were such uploads
    uint64_t device_work;  // this surely waits for all that the stream is ordered after
    struct position awaited;
    uint64_t awaited_at;
    struct stream *next_busy;
    struct stream **busy_link; // null unless it has work outstanding
};

// The nodes that a capturing stream's next work will follow.
struct last_nodes {
    uint64_t capture;
    uint64_t round_trips; // the rest holds only until there is another
    uint64_t launch_kind; // if its last call was a deferred launch
    bool are_known;
    const CUgraphNode *nodes;
    const CUgraphEdgeData *edges; // all plain
    size_t count;
    CUgraphNode placeholder;
};

struct stream {
    struct context *context;
    uint64_t last;    // the sequence of its latest deferred call
    uint64_t capture; // the last that it may have been part of, or zero
    bool blocking;    // it is ordered with the legacy stream
    struct stream_progress progress;
    struct last_nodes last_nodes;
    struct stream *next_spare;
};

struct context_progress {
    struct stream *busy;
    struct stream ended; // holds the work of its destroyed streams
    uint64_t finished;
    uint64_t last_work;
    uint64_t last_queued_on_legacy;
    uint64_t waited;  // at the last wait that reached the driver
    uint64_t queried; // at the last news of finished work that came without a wait
};

enum news {
    NEWS_OF_QUERY,
    NEWS_OF_WAIT, // which also flushes printf and trims pools
};

moment progress_now(void);

// A null stream stands for work that may be on any stream of any context.
struct position progress_add_work(struct stream *stream, bool is_deferred);

// The stream's latest work is surely a kernel, a copy or a fill, and not in a capture.
void progress_add_device_work(struct stream *stream);

// The stream's latest work may run a kernel.
void progress_add_launch(struct stream *stream);

// The stream's latest work is a wait for that position.
void progress_add_wait(struct stream *stream, struct position awaited);

// Each says what the one call that was made since `before` did, if no other came between: a
// deferred upload of a few pageable bytes, which started at once; a copy that waited for its
// stream.
void progress_note_small_upload(struct stream *stream, moment before);
void progress_note_copy_and_wait(struct stream *stream, moment before);

// What the driver has said, when asked after the moment.
void progress_note_stream(struct stream *stream, moment asked, enum news news);
void progress_note_context(struct context *context, moment asked, enum news news);
void progress_note_position(struct position position);
void progress_note_news(struct context *context, moment asked, enum news news);

void progress_begin_stream(struct stream *stream, bool may_have_work);
void progress_end_stream(struct stream *stream);
void progress_end_context(struct context *context);

struct position stream_position(struct stream *stream); // of its latest work; it may be null

bool moment_is_before(moment earlier, moment later);
bool position_is_reached(struct position position);
bool stream_has_work(const struct stream *stream); // of its own, not known to have finished
bool stream_is_idle(const struct stream *stream);
bool context_is_idle(const struct context *context);

// Whether no work is outstanding anywhere, but for that of one stream if it is given.
bool all_is_idle_except(const struct stream *stream);

// Whether all kernels have ended, whatever other work is outstanding.
bool launches_are_finished(void);

// Whether new work on the stream would wait for nothing, or only for small uploads.
bool stream_starts_at_once(const struct stream *stream);
bool stream_has_only_small_uploads(const struct stream *stream);

// Whether a wait could have an effect besides waiting: for any work since the last one, or for
// finished work that the program has learnt of.
bool context_has_work_since_wait(const struct context *context);
bool context_has_news_since_wait(const struct context *context);

// Whether queued work may be waiting for one of the program's host functions, which can end at any
// time. The first counts those that run once; the second is set for good by a graph's.
extern _Atomic long host_functions_outstanding;
extern atomic_bool graphs_have_host_functions;

static inline bool work_may_await_host_function(void)
{
    return host_functions_outstanding || graphs_have_host_functions;
}

// Sleeps while no work is outstanding, and returns whether it did. Takes the state lock.
bool progress_await_work(void);
