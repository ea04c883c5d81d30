#include "client/mirrors.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/thread.h"
#include "client/allocations.h"
#include "client/contexts.h"
#include "client/remote.h"
#include "client/shadows.h"
#include "mirror/mirror.h"
#include "wire/copy_pool.h"
#include "wire/layout.h"

#define SCAN_LIMIT MIB          // of a call's arguments, and of each exposed range
#define POLLED_LIMIT (64 * KIB) // exposed ranges up to this size are exchanged all the time
#define SHORTEST_POLL_NS (20 * NS_PER_US)
#define LONGEST_POLL_NS (20 * NS_PER_MS)

struct region {
    struct shadow shadow;
    struct mirror mirror; // it has a twin once exposed
    struct region *next_exposed;
    bool loan;
    unsigned downloads_pending;
};

struct transfer {
    struct span span;
    bool to_program;
};

_Atomic size_t mirror_count;

// The layout lock is held while regions are added or removed, over round trips. The exchange lock,
// taken after it, guards the regions; callbacks need it, so it is never held over a round trip.
static pthread_mutex_t layout_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t exchange_lock = PTHREAD_MUTEX_INITIALIZER;
static struct range_index regions;
static struct region *exposed;
static size_t hidden_count;
static size_t loan_count;
static bool polling;

bool mirrors_are_strict(void)
{
    static const char *const modes[] = {"auto", "strict", NULL};
    static _Atomic int mode = -1;
    if (mode < 0)
        mode = setting_choice(SETTING_MIRROR, modes, 0);
    return mode;
}

static struct region *first_region(uint64_t start, uint64_t end)
{
    return (struct region *)range_index_first(&regions, start, end);
}

static uint64_t end_of(const struct region *region)
{
    return region->shadow.span.start + region->shadow.span.size;
}

static bool is_hidden(const struct region *region)
{
    return region && region->shadow.view && !region->mirror.twin;
}

// Nothing tells us when the program frees memory that a graph once copied.
static bool is_still_mapped(const struct region *region)
{
    struct span pages = pages_of(region->shadow.span.start, region->shadow.span.size);
    return msync((void *)pages.start, pages.size, MS_ASYNC) == 0;
}

static bool is_polled(const struct region *region)
{
    return !region->loan && region->mirror.size <= POLLED_LIMIT;
}

// Serves a kernel and a host thread that poll each other's flags. It slows down while nothing
// moves, and ends with the last small region.
static void *poll_small_regions(void *unused)
{
    (void)unused;
    uint64_t work_seen = 0;
    for (int64_t pause = SHORTEST_POLL_NS; pause;) {
        nanosleep(&(struct timespec){.tv_nsec = pause}, NULL);
        uint64_t work = await_outstanding_work();
        bool moved = work != work_seen;
        work_seen = work;
        pthread_mutex_lock(&exchange_lock);
        polling = false;
        for (struct region *at = exposed; at; at = at->next_exposed) {
            polling |= is_polled(at);
            if (is_polled(at) && is_still_mapped(at)) {
                moved |= mirror_pull(&at->mirror);
                moved |= mirror_push(&at->mirror);
            }
        }
        pause = moved ? SHORTEST_POLL_NS : (int64_t)smaller(pause + pause / 8, LONGEST_POLL_NS);
        pause = polling ? pause : 0;
        pthread_mutex_unlock(&exchange_lock);
    }
    return NULL;
}

// Needs the exchange lock.
static bool expose(struct region *region)
{
    if (!mirror_start(&region->mirror))
        return false;
    if (region->mirror.size >= COSTLY_BYTES && !connection.remote)
        log_once(
            LOG_WARN,
            "the GPU may use %zu MiB of the program's own memory, which makes every launch and "
            "wait slow; allocate it with cudaHostAlloc instead",
            region->mirror.size / MIB);
    remote_expose((struct span){region->shadow.device_start, region->mirror.size});
    region->next_exposed = exposed;
    exposed = region;
    hidden_count--;
    if (!polling && is_polled(region))
        polling = thread_start("culvert-mirror", poll_small_regions, NULL);
    return true;
}

CUresult mirrors_expose(struct span span)
{
    CUresult result = CUDA_SUCCESS;
    bool drained = false;
    uint64_t from = span.start;
    pthread_mutex_lock(&exchange_lock);
    for (struct region *at; !result && (at = first_region(from, span.start + span.size));) {
        // Exposing overwrites the shadow, where a download may have landed and not been collected.
        if (is_hidden(at) && at->downloads_pending && !drained) {
            struct allocation registration;
            allocation_describe(at->shadow.span.start, &registration);
            pthread_mutex_unlock(&exchange_lock);
            context_drain(registration.context);
            pthread_mutex_lock(&exchange_lock);
            drained = true;
            continue;
        }
        if (is_hidden(at) && !expose(at))
            result = CUDA_ERROR_OUT_OF_MEMORY;
        from = end_of(at);
    }
    pthread_mutex_unlock(&exchange_lock);
    return result;
}

// The first word that points into a hidden region, or zero. Needs the exchange lock.
__attribute__((no_sanitize("address", "thread"))) static uint64_t find_pointer(const void *bytes,
                                                                               size_t size)
{
    const uint64_t *word = (const uint64_t *)round_up((uintptr_t)bytes, sizeof *word);
    uintptr_t end = (uintptr_t)bytes + smaller(size, SCAN_LIMIT);
    for (; hidden_count && (uintptr_t)(word + 1) <= end; word++) {
        uint64_t value = *word;
        if (value >= PAGE_BYTES && value < USER_ADDRESS_LIMIT &&
            is_hidden((struct region *)range_index_find(&regions, value)))
            return value;
    }
    return 0;
}

static uint64_t next_pointer_to_hidden(const struct call *call)
{
    // A linear copy's own addresses do not count: it moves its bytes by transfers.
    size_t skipped = sizeof(struct request_header) +
                     (call->number == CALL_cvCopy ? sizeof(struct linear_copy) : 0);
    pthread_mutex_lock(&exchange_lock);
    uint64_t pointer = find_pointer(call->message.bytes + skipped, call->message.size - skipped);
    for (const struct region *at = exposed; at && hidden_count && !pointer; at = at->next_exposed)
        if (!at->loan && is_still_mapped(at))
            pointer = find_pointer(at->mirror.near, at->mirror.size);
    pthread_mutex_unlock(&exchange_lock);
    return pointer;
}

CUresult mirrors_before(const struct call *call)
{
    CUresult result = CUDA_SUCCESS;
    if (call_traits[call->number].effect == EFFECT_WORK)
        for (uint64_t pointer; !result && (pointer = next_pointer_to_hidden(call));)
            result = mirrors_expose((struct span){pointer, 1});
    mirrors_push(call->number == CALL_cuGraphLaunch);
    return result;
}

void mirrors_push(bool with_loans)
{
    pthread_mutex_lock(&exchange_lock);
    for (struct region *at = exposed; at; at = at->next_exposed)
        if ((with_loans || !at->loan) && is_still_mapped(at))
            mirror_push(&at->mirror);
    pthread_mutex_unlock(&exchange_lock);
}

void mirrors_pull(void)
{
    pthread_mutex_lock(&exchange_lock);
    for (struct region *at = exposed; at; at = at->next_exposed)
        mirror_pull(&at->mirror);
    pthread_mutex_unlock(&exchange_lock);
}

bool mirror_is_hidden(uint64_t address)
{
    pthread_mutex_lock(&exchange_lock);
    bool hidden = is_hidden(first_region(address, address + 1));
    pthread_mutex_unlock(&exchange_lock);
    return hidden;
}

// If the region has been exposed since, the exchange around every callback does the work.
static void finish_transfer(struct transfer *transfer, bool moves_bytes)
{
    struct span span = transfer->span;
    pthread_mutex_lock(&exchange_lock);
    struct region *region = first_region(span.start, span.start + 1);
    if (is_hidden(region) && span.start + span.size <= end_of(region)) {
        uint8_t *shadow = region->shadow.view + (span.start - region->shadow.span.start);
        region->downloads_pending -= transfer->to_program && region->downloads_pending;
        if (moves_bytes && transfer->to_program)
            pool_copy((void *)span.start, shadow, span.size);
        else if (moves_bytes)
            pool_copy_uncached(shadow, (void *)span.start, span.size);
    }
    pthread_mutex_unlock(&exchange_lock);
    free(transfer);
}

static void run_transfer(void *transfer)
{
    finish_transfer(transfer, true);
}

CUresult mirror_transfer_in_stream(struct span span, bool to_program, CUstream stream)
{
    struct transfer *transfer = malloc(sizeof *transfer);
    if (!transfer)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *transfer = (struct transfer){span, to_program};
    pthread_mutex_lock(&exchange_lock);
    struct region *region = first_region(span.start, span.start + 1);
    if (region)
        region->downloads_pending += to_program;
    pthread_mutex_unlock(&exchange_lock);
    CUresult result = client_cuLaunchHostFunc(stream, run_transfer, transfer);
    if (result)
        finish_transfer(transfer, false);
    return result;
}

// This and the three after it need the layout lock.
static void remove_region(struct region *region)
{
    pthread_mutex_lock(&exchange_lock);
    hidden_count -= is_hidden(region);
    for (struct region **link = &exposed; *link; link = &(*link)->next_exposed) {
        if (*link == region) {
            *link = region->next_exposed;
            break;
        }
    }
    range_index_remove(&regions, &region->shadow.span);
    loan_count -= region->loan;
    mirror_count--;
    pthread_mutex_unlock(&exchange_lock);
    shadow_remove(&region->shadow, &regions);
    mirror_stop(&region->mirror);
    free(region);
}

static CUresult add_region(struct span span, int file, uint64_t offset, bool loan,
                           uint64_t *device_start)
{
    struct region *region = calloc(1, sizeof *region);
    if (!region)
        return CUDA_ERROR_OUT_OF_MEMORY;
    region->shadow.span = span;
    region->loan = loan;
    CUresult result = shadow_make(&region->shadow, &regions, file, offset);
    if (result) {
        free(region);
        return result;
    }
    region->mirror = (struct mirror){(void *)span.start, region->shadow.view, NULL, span.size};
    *device_start = region->shadow.device_start;
    pthread_mutex_lock(&exchange_lock);
    bool ready = range_index_add(&regions, &region->shadow.span);
    hidden_count += is_hidden(region);
    loan_count += loan;
    mirror_count++;
    ready = ready && (!loan || expose(region));
    pthread_mutex_unlock(&exchange_lock);
    if (!ready)
        remove_region(region);
    return ready ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static CUresult add_loan(uint64_t start, uint64_t end)
{
    uint64_t device_start = start;
    CUresult result =
        start < end ? add_region((struct span){start, end - start}, -1, 0, true, &device_start)
                    : CUDA_SUCCESS;
    if (result || device_start == start)
        return result;
    remove_region(first_region(start, end));
    log_error("a graph copies pageable memory at an address that the worker uses itself; copy "
              "pinned memory instead, or turn address randomisation on");
    return CUDA_ERROR_NOT_SUPPORTED;
}

static CUresult lend_gaps(struct span span)
{
    CUresult result = CUDA_SUCCESS;
    for (uint64_t from = span.start, end = span.start + span.size; !result && from < end;) {
        const struct region *next = first_region(from, end);
        result = add_loan(from, next ? next->shadow.span.start : end);
        from = next ? end_of(next) : end;
    }
    return result;
}

CUresult mirrors_lend(struct span span)
{
    struct span pages = pages_of(span.start, span.size);
    if (span.size > USER_ADDRESS_LIMIT || msync((void *)pages.start, pages.size, MS_ASYNC) != 0)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&layout_lock);
    CUresult result = lend_gaps(span);
    pthread_mutex_unlock(&layout_lock);
    return result ? result : mirrors_expose(span);
}

void mirrors_end_loans(void)
{
    pthread_mutex_lock(&layout_lock);
    bool any = loan_count;
    pthread_mutex_unlock(&layout_lock);
    // A destroyed graph may still be running.
    if (!any || open_captures || !this_thread.context || context_drain(this_thread.context))
        return;
    pthread_mutex_lock(&layout_lock);
    uint64_t from = 0;
    for (struct region *at; (at = first_region(from, UINT64_MAX));) {
        from = end_of(at);
        if (at->loan)
            remove_region(at);
    }
    pthread_mutex_unlock(&layout_lock);
}

// A registration takes over the parts of loans that it covers.
CUresult mirror_add_registered(struct span span, int file, uint64_t offset, uint64_t *device_start)
{
    uint64_t end = span.start + span.size;
    bool was_lent = false;
    CUresult result = CUDA_SUCCESS;
    pthread_mutex_lock(&layout_lock);
    for (struct region *at; !result && (at = first_region(span.start, end));) {
        struct span old = at->shadow.span;
        if (!at->loan) {
            result = CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
            break;
        }
        bool whole = is_still_mapped(at);
        remove_region(at);
        if (whole) {
            add_loan(old.start, span.start);
            add_loan(end, old.start + old.size);
        }
        was_lent = true;
    }
    if (!result)
        result = add_region(span, file, offset, false, device_start);
    pthread_mutex_unlock(&layout_lock);
    if (!result && was_lent)
        mirrors_expose(span);
    return result;
}

void mirror_remove_registered(uint64_t start)
{
    pthread_mutex_lock(&layout_lock);
    struct region *region = first_region(start, start + 1);
    if (region)
        remove_region(region);
    pthread_mutex_unlock(&layout_lock);
}
