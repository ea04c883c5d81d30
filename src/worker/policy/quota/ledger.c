#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>

#include "base/clock.h"
#include "worker/policy/quota/parts.h"

void (*quota_trim)(void);
_Thread_local int64_t quota_freed;

static struct ledger_slot warm_slot;
static struct ledger_slot *slot = &warm_slot;

// Keeps readings in order, and guards the count.
static pthread_mutex_t figure_lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned open_changes;

void quota_open_slot(void)
{
    slot = &own_ledger->slots[own_account->terms.ledger_slot];
    slot->changed = clock_ns();
    slot->gpu = warm_slot.gpu;
    if (slot->gpu)
        quota_measure();
}

bool quota_is_limited(void)
{
    return gpu_is_limited() && slot != &warm_slot;
}

uint64_t quota_own_gpu(void)
{
    return slot->gpu + slot->promised;
}

static bool is_within(uint64_t limit, uint64_t held, uint64_t more, uint64_t overdraft)
{
    return !limit || sub_sat(held + min_u64(more, ABSURD_BYTES), overdraft) <= limit;
}

static bool fits_own_limit(uint64_t more, uint64_t overdraft)
{
    return is_within(own_account->memory.gpu_limit, quota_own_gpu(), more, overdraft);
}

static bool fits_shared_limits(uint64_t more, uint64_t overdraft)
{
    uint64_t tenants = own_ledger->gpu_limit;
    uint64_t tokens = own_account->memory.token_limit;
    if (!tenants && !tokens)
        return true;
    struct tenant_holdings held = tenant_holdings();
    return is_within(tenants, held.gpu, more, overdraft) &&
           is_within(tokens, held.token_gpu, more, overdraft);
}

bool quota_fits(uint64_t more, uint64_t overdraft)
{
    return !quota_is_limited() ||
           (fits_own_limit(more, overdraft) && fits_shared_limits(more, overdraft));
}

void quota_promise(int64_t bytes)
{
    slot->promised += (uint64_t)bytes;
}

// Returns how much the figure rose.
static int64_t record(int64_t growth, bool measures, int opened)
{
    pthread_mutex_lock(&figure_lock);
    slot->changed = NEVER;
    uint64_t before = slot->gpu;
    uint64_t after;
    if (!measures || !quota_is_limited() || !meter_read(&after))
        after = growth < 0 ? sub_sat(before, (uint64_t)-growth) : before + (uint64_t)growth;
    slot->gpu = after;
    open_changes += (unsigned)opened;
    if (!open_changes)
        slot->changed = clock_ns();
    pthread_mutex_unlock(&figure_lock);
    return (int64_t)(after - before);
}

void quota_adjust(int64_t growth)
{
    if (growth)
        record(growth, true, 0);
}

void quota_measure(void)
{
    record(0, true, 0);
}

static bool fits_after_trimming(uint64_t more, uint64_t overdraft)
{
    if (quota_fits(more, overdraft))
        return true;
    quota_trim();
    quota_measure();
    return quota_fits(more, overdraft);
}

CUresult change_begin(struct quota_call *change, uint64_t least)
{
    *change = (struct quota_call){
        .is_open = true, .promised = quota_is_limited() ? min_u64(least, ABSURD_BYTES) : 0};
    if (change->promised) {
        if (!fits_after_trimming(least, 0))
            return quota_refuse(least);
        quota_promise((int64_t)change->promised);
        if (!quota_fits(0, 0)) { // another process was as quick
            quota_promise(-(int64_t)change->promised);
            return quota_refuse(least);
        }
    }
    record(0, false, 1);
    return CUDA_SUCCESS;
}

bool change_end(struct quota_call *change, int64_t growth)
{
    growth -= quota_freed;
    quota_freed = 0;
    bool is_tight = meter_works() && !quota_fits(2 * GRANULE_BYTES, 0); // trust no prediction then
    int64_t rise = record(growth, growth || is_tight, -1);
    quota_promise(-(int64_t)change->promised);
    return growth < 0 || rise <= 0 || fits_after_trimming(0, 0);
}

// The rest of the size may fit in a granule that is held already.
CUresult quota_begin(struct quota_call *call, uint64_t size)
{
    return change_begin(call, round_down(size, GRANULE_BYTES));
}

CUresult quota_end(struct quota_call *call, CUresult result)
{
    change_end(call, 0);
    return result;
}

CUresult quota_settle(CUresult result)
{
    int64_t freed = quota_freed;
    quota_freed = 0;
    quota_adjust(-freed);
    return result;
}

int64_t context_grow(int64_t growth)
{
    struct object *context = object_lock(objects_current_context());
    if (context && growth < 0)
        growth = -(int64_t)min_u64((uint64_t)-growth, context->unpredicted);
    if (context)
        context->unpredicted += (uint64_t)growth;
    objects_unlock();
    return context ? growth : 0;
}

static bool read_free_memory(size_t *available)
{
    size_t total;
    struct quiet quiet = quiet_begin();
    CUresult result = native_driver->cuMemGetInfo_v2(available, &total);
    quiet_end(quiet);
    return !result;
}

CUresult change_begin_unknown(struct quota_call *change, uint64_t least)
{
    CUresult result = change_begin(change, least);
    if (!result && quota_is_limited() && !meter_works()) {
        quota_measure();
        change->probes = !meter_works() && read_free_memory(&change->free_before);
    }
    return result;
}

bool change_end_unknown(struct quota_call *change, uint64_t overdraft, int64_t *growth)
{
    size_t available;
    int64_t probed = 0;
    if (change->probes && read_free_memory(&available))
        probed = context_grow((int64_t)(change->free_before - available));
    int64_t rise = record(probed, true, -1);
    quota_promise(-(int64_t)change->promised);
    if (growth)
        *growth = rise;
    return rise <= 0 || fits_after_trimming(0, overdraft);
}

static uint64_t in_mib(uint64_t bytes)
{
    return bytes / MIB + (bytes % MIB != 0);
}

// The worker's stderr is the client's.
CUresult quota_refuse(uint64_t wanted)
{
    static _Atomic uint64_t blamed;
    struct tenant_holdings holdings = tenant_holdings();
    uint64_t tenants = own_ledger->gpu_limit;
    uint64_t tokens = own_account->memory.token_limit;
    uint64_t clients = own_account->memory.gpu_limit;
    bool is_tokens = tokens && (!tenants || sub_sat(tokens, holdings.token_gpu) <=
                                                sub_sat(tenants, holdings.gpu));
    uint64_t shared = is_tokens ? tokens : tenants;
    uint64_t held = is_tokens ? holdings.token_gpu : holdings.gpu;
    bool is_own = !shared || !fits_own_limit(wanted, 0) ||
                  (clients && sub_sat(clients, quota_own_gpu()) <= sub_sat(shared, held));
    if (is_tokens && tokens <= clients) // a higher `--memory` would not help
        is_own = false;
    uint64_t limit = is_own ? clients : shared;
    if (atomic_exchange(&blamed, limit) == limit)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (is_own)
        fprintf(stderr,
                "culvert: warn: out of memory: this program has a GPU memory quota of %" PRIu64
                " MiB, with %" PRIu64 " MiB in use; free some, or raise `--memory`\n",
                in_mib(limit), in_mib(quota_own_gpu()));
    else if (is_tokens)
        fprintf(stderr,
                "culvert: warn: out of memory: this token has a GPU memory quota of %" PRIu64
                " MiB, with %" PRIu64 " MiB in use; free some, or ask for a token with more\n",
                in_mib(limit), in_mib(held));
    else
        fprintf(stderr,
                "culvert: warn: out of memory: tenant %.*s has a GPU memory quota of %" PRIu64
                " MiB, with %" PRIu64
                " MiB in use; free some, or ask the operator to raise `memory`\n",
                ACCOUNT_TENANT_BYTES, own_account->terms.tenant, in_mib(limit), in_mib(held));
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult quota_take_back(struct handle made, uint64_t wanted)
{
    const struct driver *cuda = tracked_driver;
    void *handle = (void *)made.value;
    struct quota_call change;
    struct quiet quiet = quiet_begin();
    change_begin_unknown(&change, 0);
    change.probes &= made.kind == HANDLE_CUmodule || made.kind == HANDLE_CUlibrary ||
                     made.kind == HANDLE_CUgraphExec;
    if (made.kind == HANDLE_memory)
        cuda->cuMemFree_v2(made.value);
    else if (made.kind == HANDLE_memory_32)
        cuda->cuMemFree((uint32_t)made.value);
    else if (made.kind == HANDLE_CUmemGenericAllocationHandle)
        cuda->cuMemRelease(made.value);
    else if (made.kind == HANDLE_CUarray)
        cuda->cuArrayDestroy(handle);
    else if (made.kind == HANDLE_CUmipmappedArray)
        cuda->cuMipmappedArrayDestroy(handle);
    else if (made.kind == HANDLE_CUmodule)
        cuda->cuModuleUnload(handle);
    else if (made.kind == HANDLE_CUlibrary)
        cuda->cuLibraryUnload(handle);
    else if (made.kind == HANDLE_CUgraphExec)
        cuda->cuGraphExecDestroy(handle);
    else if (made.kind == HANDLE_CUgreenCtx)
        cuda->cuGreenCtxDestroy(handle);
    else if (made.kind == HANDLE_CUcontext)
        cuda->cuCtxDestroy_v2(handle);
    quota_settle(CUDA_SUCCESS);
    change_end_unknown(&change, 0, NULL);
    quiet_end(quiet);
    return quota_refuse(wanted);
}
