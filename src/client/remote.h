// The client's part in using a worker behind gateways; see wire/notes.h. Where the worker is on
// this machine, these tell nobody anything.
#pragma once
#include "client/call.h"
#include "wire/notes.h"

// Null unless the worker is remote.
extern struct remote_page *remote_page;

// Call these without the state lock.
void remote_tell(struct note note);

static inline void remote_tell_of(enum note_kind kind, struct span span)
{
    remote_tell((struct note){.kind = kind, .span = span});
}

// From now on the gateways exchange all changes in the memory around the span.
void remote_expose(struct span span);

// cvMapHost and cvUnmapHost.
CUresult worker_map(int file, struct span pages_of_file, uint64_t *address);
void worker_unmap(struct span pages);

// Exposes the host memory that a call to a remote worker names.
void remote_before(const struct call *call);

// Whether queued work may be waiting for the program, which could then still write to the source of
// a copy that is queued behind it. Needs the state lock.
bool work_may_await_program(void);

// Counts host functions and stream callbacks that have yet to run.
extern _Atomic long callbacks_outstanding;

// Set once any graph may hold work that waits for the program.
extern atomic_bool graphs_may_await_program;
