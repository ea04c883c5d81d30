#include "client/rpc/spares.h"

#include "client/rpc/call.h"
#include "client/rpc/waits.h"
#include "client/state/captures.h"

#define SPARE_LIMIT 32
#define LARGEST_PLAIN_SPARE MIB // the driver packs these into shared pages, and so keeps them too
#define SPARE_BYTES_LIMIT (64 * MIB)
#define RECENT_FREES 64

// A plain spare lasts only while its context is idle, since freeing it later would wait for work
// that the program has not waited for. A pool's is reused only in the stream that freed it, and
// lasts only while no capture is open, which its free could land in.
struct spare {
    struct allocation record;
    CUstream stream;
};

// The lock is held while spares are freed, so a call that must follow that waits for it.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct spare spares[SPARE_LIMIT];
static _Atomic unsigned spare_count, plain_count;
static uint64_t spare_bytes;
static _Thread_local bool is_releasing;

static _Atomic uint64_t recent_frees[RECENT_FREES]; // their keys

// Needs the state lock.
static bool context_allows_spares(void)
{
    struct context *context = this_thread.context;
    return context && context == context_next(NULL) && !context_next(context) &&
           !captures_are_open() && !shares_with_other_processes && !this_thread.in_callback;
}

// A local worker answers an allocation from a pool about as soon as the driver would. A late free
// in a default stream would order other streams' work. Needs the state lock.
static bool may_be_spare(struct memory_request request)
{
    if (!request.size || !context_allows_spares())
        return false;
    if (request.kind == KIND_DEVICE)
        return request.size <= LARGEST_PLAIN_SPARE;
    return connection.remote && request.size <= SPARE_BYTES_LIMIT &&
           (uintptr_t)request.stream > (uintptr_t)CU_STREAM_PER_THREAD &&
           stream_find(request.stream);
}

// These need the lock.
static void forget(struct spare *spare)
{
    spare_bytes -= spare->record.span.size;
    plain_count -= spare->record.kind == KIND_DEVICE;
    *spare = spares[spare_count - 1];
    spare_count--;
}

// False if it has to stay: another thread has started work while this one made it a spare. The call
// counts as no work, or a stream that has just been waited for could read as busy.
static bool release(const struct spare *spare)
{
    state_lock();
    const struct stream *stream = spare->stream ? stream_find(spare->stream) : NULL;
    bool is_unused = stream ? stream_is_idle(stream) : context_is_idle(spare->record.context);
    state_unlock();
    if (!is_unused && !stream)
        return false;
    struct context *current = this_thread.context;
    this_thread.context = spare->record.context;
    struct call call;
    call_begin(&call, CALL_cvFreeSpare);
    put_word(&call.message, spare->record.span.start);
    put_word(&call.message, spare->record.kind == KIND_POOL);
    put_word(&call.message, is_unused ? 0 : (uintptr_t)spare->stream);
    call.may_defer = true;
    call_end(&call, call_send(&call));
    this_thread.context = current;
    return true;
}

static bool release_all(bool only_plain)
{
    unsigned before = spare_count;
    is_releasing = true;
    for (unsigned i = before; i--;)
        if ((!only_plain || spares[i].record.kind == KIND_DEVICE) && release(&spares[i]))
            forget(&spares[i]);
    is_releasing = false;
    return spare_count < before;
}

static bool holds(uint64_t address)
{
    for (unsigned i = 0; i < spare_count; i++)
        if (span_holds(spares[i].record.span, address))
            return true;
    return false;
}

static bool frees(const struct call *call)
{
    return call->number == CALL_cuMemFree_v2 || call->number == CALL_cuMemFreeAsync;
}

// Such a call is the program's mistake, and the driver has to refuse it.
static bool names_spare(const struct call *call)
{
    const void *arguments = call->message.bytes + sizeof(struct request_header);
    const struct linear_copy *copy = arguments;
    return call->number == CALL_cvCopy ? holds(copy->to) || holds(copy->from)
                                       : frees(call) && holds(*(const uint64_t *)arguments);
}

// An allocation that fails is made again without them.
static bool keeps_all(const struct call *call)
{
    return (call_traits[call->number].effect == EFFECT_SYNC &&
            call->number != CALL_cvInstantiate) ||
           call->number == CALL_cuMemAlloc_v2 || call->number == CALL_cvCreateEvents ||
           call->number == CALL_cvTakeOutput;
}

static bool keeps_pooled(const struct call *call)
{
    return call->number != CALL_cuStreamBeginCapture_v2 &&
           (call->may_defer || call->number == CALL_cvCopy || frees(call) ||
            call->number == CALL_cuMemAllocAsync || call->number == CALL_cuMemAllocFromPoolAsync);
}

static void before_call(const struct call *call)
{
    if (!spare_count || is_releasing || call->thread->in_callback || keeps_all(call) ||
        (!plain_count && call->may_defer && keeps_pooled(call)))
        return;
    pthread_mutex_lock(&lock);
    release_all(keeps_pooled(call) && !names_spare(call));
    pthread_mutex_unlock(&lock);
}

bool spares_release(void)
{
    if (!spare_count || this_thread.in_callback || connection_check())
        return false;
    pthread_mutex_lock(&lock);
    bool any = release_all(false);
    pthread_mutex_unlock(&lock);
    return any;
}

void spares_end_context(void)
{
    spares_release();
    pthread_mutex_lock(&lock);
    while (spare_count)
        forget(spares);
    pthread_mutex_unlock(&lock);
}

void spare_take(struct allocation *record, struct memory_request wanted)
{
    *record = (struct allocation){
        .span.size = wanted.size, .kind = wanted.kind, .context = this_thread.context};
    if (!may_shortcut())
        return;
    state_lock();
    const uint64_t words[] = {wanted.kind, wanted.size, (uintptr_t)wanted.pool,
                              clocks.scopes[SCOPE_POOLS]};
    uint64_t key = record->spare_key =
        may_be_spare(wanted) ? hash_bytes(0, words, sizeof words) | 1 : 0;
    state_unlock();
    record->recurs = key && recent_frees[key / 2 % RECENT_FREES] == key;
    if (!key || !spare_count)
        return;
    pthread_mutex_lock(&lock);
    for (struct spare *at = spares; !record->span.start && at < spares + spare_count; at++) {
        if (at->record.spare_key == key && at->record.span.size == wanted.size &&
            at->stream == wanted.stream) {
            record->span.start = at->record.span.start;
            record->recurs = record->was_spare = true;
            forget(at);
        }
    }
    pthread_mutex_unlock(&lock);
}

// The checks come after `spare_count` has risen, so a capture or work that begins later finds it.
static bool add(const struct allocation *record, CUstream stream)
{
    if (spare_count == SPARE_LIMIT || spare_bytes + record->span.size > SPARE_BYTES_LIMIT) {
        release_all(false);
        return false;
    }
    struct spare *spare = &spares[spare_count];
    *spare = (struct spare){*record, stream};
    call_release_spares = before_call;
    spare_bytes += record->span.size;
    plain_count += record->kind == KIND_DEVICE;
    spare_count++;
    state_lock();
    bool may_stay =
        may_be_spare((struct memory_request){record->kind, record->span.size, NULL, stream}) &&
        (record->kind == KIND_POOL || context_is_idle(record->context));
    state_unlock();
    if (may_stay && allocation_take(record))
        return true;
    forget(spare);
    return false;
}

bool spare_keep(CUdeviceptr start, enum memory_kind kind, CUstream stream)
{
    struct allocation found;
    if (!may_shortcut() || !allocation_describe(start, &found) || !found.spare_key ||
        found.span.start != start || found.kind != kind || found.synchronous || !found.context ||
        found.context != this_thread.context)
        return false;
    recent_frees[found.spare_key / 2 % RECENT_FREES] = found.spare_key;
    state_lock();
    bool is_wanted = found.recurs && context_allows_spares();
    state_unlock();
    // A plain free waits for the context.
    if (!is_wanted || (kind == KIND_DEVICE && context_await()))
        return false;
    pthread_mutex_lock(&lock);
    bool is_kept = add(&found, stream);
    pthread_mutex_unlock(&lock);
    return is_kept;
}
