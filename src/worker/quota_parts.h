// What the parts of the quota layer share.
//
// The ledger holds NVML's figure for this process, read after each call that may have changed it.
// Without a limit, or where NVML does not show this process, it holds the sum of predictions.
#pragma once
#include <pthread.h>

#include "base/handle_map.h"
#include "wire/quota_view.h"
#include "worker/driver.h"
#include "worker/quota.h"

#define GRANULE_BYTES (2 * MIB) // the driver takes GPU memory in these

extern struct driver quota_below[2];
#define below (&quota_below[driver_is_per_thread])

// Guards the records of all parts but the pools'. Never held during a call to the driver.
extern pthread_mutex_t quota_lock;

// quota_ledger.c

bool quota_is_limited(void);
bool quota_fits(uint64_t more, uint64_t overdraft);
void quota_promise(int64_t bytes);
uint64_t quota_own_gpu(void);

// Brackets a call that may take or free GPU memory.
struct change {
    uint64_t promised;
    bool probes; // by cuMemGetInfo
    size_t free_before;
};

// Sets aside the least that the call will take. If that fails, there is no change to end.
CUresult change_begin(struct change *change, uint64_t least);

// False if it grew and is now over a limit, even after trimming pools.
bool change_end(struct change *change, int64_t growth);

// The same for a call whose cost cannot be predicted. The current context owns what it takes.
CUresult change_begin_unknown(struct change *change, uint64_t least);
bool change_end_unknown(struct change *change, uint64_t overdraft, int64_t *growth);

// For what the driver has taken or freed by itself.
void quota_adjust(int64_t growth);
void quota_measure(void);

// Tells the client, once for each limit, and returns CUDA_ERROR_OUT_OF_MEMORY.
CUresult quota_refuse(uint64_t wanted);

CUresult pinned_charge(uint64_t bytes);
void pinned_refund(uint64_t bytes);

// The layer's own calls must not spoil a capture, or show in the program's logs.
struct aside {
    CUstreamCaptureMode mode;
    bool skipped_logs;
};
struct aside aside_begin(void);
void aside_end(struct aside aside);

// quota_meter.c

bool meter_read(uint64_t *bytes); // one thread at a time
bool meter_works(void);

// quota_contexts.c

typedef uint64_t context_key; // zero is none
context_key context_in_use(void);
uint64_t resident_threads(void); // on the current context's device

// Returns the part of `growth` that counts: a context cannot give back more than it took.
int64_t context_grow(int64_t growth);

// The driver has just taken `growth` for code, which may have been a heap that was promised.
void context_note_code(int64_t growth);

// The others

void memory_end_context(context_key context);
CUresult memory_free_async(CUdeviceptr start, CUstream stream);
CUresult pools_free(CUdeviceptr start); // as cuMemFree
void launches_forget(void);
void pools_refresh(void);
void pools_trim(void);
CUresult graphs_check_allocation(uint64_t size);
void graphs_trim(void);

void quota_wrap_code(struct driver *table);
void quota_wrap_contexts(struct driver *table);
void quota_wrap_graphs(struct driver *table);
void quota_wrap_memory(struct driver *table);
void quota_wrap_pools(struct driver *table);
void quota_wrap_sizes(struct driver *table);
void quota_wrap_virtual_memory(struct driver *table);
