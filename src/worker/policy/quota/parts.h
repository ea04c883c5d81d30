// What the parts of the quota policy share.
#pragma once
#include "protocol/quota_view.h"
#include "worker/policy/quota/quota.h"

#define ABSURD_BYTES ((uint64_t)1 << 50) // sums of these cannot overflow
#define GRANULE_BYTES (2 * MIB)          // the driver takes GPU memory in these

// ledger.c

bool quota_is_limited(void);
bool quota_fits(uint64_t more, uint64_t overdraft);
void quota_promise(int64_t bytes);
uint64_t quota_own_gpu(void);

// What gives back the memory that pools and graphs keep in reserve.
extern void (*quota_trim)(void);

// What this thread's call has freed so far, by the objects that it ended.
extern _Thread_local int64_t quota_freed;

// If this fails, there is no change to end.
CUresult change_begin(struct quota_call *change, uint64_t least);

// False if it grew and is now over a limit, even after trimming.
bool change_end(struct quota_call *change, int64_t growth);

// The same for a call whose cost cannot be predicted. The current context owns what it takes.
CUresult change_begin_unknown(struct quota_call *change, uint64_t least);
bool change_end_unknown(struct quota_call *change, uint64_t overdraft, int64_t *growth);

// Returns the part of `growth` that counts: a context cannot give back more than it took.
int64_t context_grow(int64_t growth);

// For what the driver has taken or freed by itself.
void quota_adjust(int64_t growth);
void quota_measure(void);

// Tells the client, once for each limit, and returns CUDA_ERROR_OUT_OF_MEMORY.
CUresult quota_refuse(uint64_t wanted);

// The same, after destroying what the call has made.
CUresult quota_take_back(struct handle made, uint64_t wanted);

// meter.c

bool meter_read(uint64_t *bytes); // one thread at a time
bool meter_works(void);

// contexts.c

uint64_t resident_threads(void); // on the current context's device

// Counts what may make any function's next launch take memory again.
extern _Atomic uint64_t limit_changes;

// The driver has just taken `growth` for code, which may have been a heap that was promised.
void context_note_code(int64_t growth);

// pools.c and graphs.c

void pools_trim(void);
void graphs_trim(void);
