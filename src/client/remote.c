#include "client/remote.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "client/allocations.h"
#include "client/channels.h"
#include "client/mirrors.h"
#include "client/streams.h"

#define EXIT_PATIENCE_NS (200 * NS_PER_MS)
#define EXIT_POLL_US 100

struct remote_page *remote_page;
_Atomic long callbacks_outstanding;
atomic_bool graphs_may_await_program;

// If the gateway is gone, the next call finds out.
void remote_tell(struct note note)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct ring notes;
    if (!connection.remote || !connection_started())
        return;
    pthread_mutex_lock(&lock);
    if (!notes.bytes)
        notes = (struct ring){.counters = &remote_page->note_counters,
                              .bytes = remote_page->notes,
                              .capacity = sizeof remote_page->notes,
                              .patience = &reply_patience};
    ring_write(&notes, &note, sizeof note);
    pthread_mutex_unlock(&lock);
}

// The end of a container kills the gateway before its goodbye, and the server would take that for
// an outage. This is only a notice, since later destructors may still call the driver.
__attribute__((destructor)) static void announce_exit(void)
{
    if (!connection.remote || connection.refusal || !connection_send(CONTROL_EXITING, 0, -1))
        return;
    int64_t deadline = clock_ns() + EXIT_PATIENCE_NS;
    while (!remote_page->exit_is_announced && clock_ns() < deadline)
        usleep(EXIT_POLL_US);
}

void remote_expose(struct span span)
{
    if (connection.remote && span.size >= COSTLY_BYTES)
        log_once(LOG_WARN,
                 "the remote GPU may use %zu MiB of host memory directly, which makes every launch "
                 "and wait slow; keep it in device memory, and move it with plain copies",
                 (size_t)span.size / MIB);
    remote_tell_of(NOTE_EXPOSE, span);
}

CUresult worker_map(int file, struct span pages_of_file, uint64_t *address)
{
    file_token token = connection_send_file(file);
    if (token)
        remote_tell((struct note){NOTE_MAP, 0, token, pages_of_file});
    CUresult result = rpc_cvMapHost(token, pages_of_file.start, pages_of_file.size, address);
    if (token)
        remote_tell((struct note){NOTE_PLACE, 0, token, {result ? 0 : *address, 0}});
    // The far gateway passes on no file when it has no memory for one.
    return connection.remote && result == CUDA_ERROR_OPERATING_SYSTEM ? CUDA_ERROR_OUT_OF_MEMORY
                                                                      : result;
}

void worker_unmap(struct span pages)
{
    remote_tell_of(NOTE_UNMAP, pages);
    rpc_cvUnmapHost(pages.start, pages.size);
}

static bool suspicion_stands(const struct context *context)
{
    const struct stream *stream = context->suspect ? stream_find(context->suspect) : NULL;
    return context->idle_at < context->suspected_at &&
           (!stream || stream->idle_at < context->suspected_at);
}

bool work_may_await_program(void)
{
    return callbacks_outstanding || suspicion_stands(this_thread.context);
}

// One stream is tracked, so that waiting for it clears the suspicion; several need the context.
static void suspect(const struct call *call)
{
    struct context *context = this_thread.context;
    graphs_may_await_program = true;
    if (!context)
        return;
    CUstream stream = stream_is_per_thread(call->stream) ? NULL
                      : stream_is_legacy(call->stream)   ? CU_STREAM_LEGACY
                                                         : call->stream;
    context->suspect = suspicion_stands(context) && context->suspect != stream ? NULL : stream;
    context->suspected_at = clocks.work + 1;
}

// The next word that points into host memory of the program's. Needs the state lock.
static struct allocation *next_named(const uint64_t **word, const uint64_t *end)
{
    const struct span hull = host_allocations_hull;
    while (*word < end) {
        uint64_t value = *(*word)++;
        struct allocation *found = value - hull.start < hull.size ? allocation_find(value) : NULL;
        if (found && kind_is_host(found->kind) && !found->internal)
            return found;
    }
    return NULL;
}

// These name host memory without giving the GPU its address. A linear copy moves its own bytes.
static size_t bytes_to_skip(const struct call *call)
{
    switch (call->number) {
    case CALL_cvMapHost:
    case CALL_cvUnmapHost:
    case CALL_cuMemHostRegister_v2:
    case CALL_cuMemHostUnregister:
    case CALL_cvPointerAttribute:
    case CALL_cuPointerSetAttribute:
    case CALL_cuMemGetAddressRange_v2:
        return call->message.size;
    case CALL_cvCopy:
        return sizeof(struct request_header) + sizeof(struct linear_copy);
    default:
        return call_traits[call->number].remember ? call->message.size
                                                  : sizeof(struct request_header);
    }
}

static bool waits_for_memory(const struct call *call)
{
    switch (call->number) {
    case CALL_cuStreamWaitValue32_v2:
        return !call->may_defer; // which it may only for a fence
    case CALL_cuStreamWaitValue32:
    case CALL_cuStreamWaitValue64:
    case CALL_cuStreamWaitValue64_v2:
    case CALL_cuStreamBatchMemOp:
    case CALL_cuStreamBatchMemOp_v2:
    case CALL_cuGraphAddBatchMemOpNode:
        return true;
    default:
        return call->number == CALL_cuGraphLaunch && graphs_may_await_program;
    }
}

// A copy on the legacy stream waits for the work of all blocking streams.
static void note_blocking_work(const struct call *call)
{
    const struct stream *stream = stream_find(call->stream);
    struct context *context = stream ? stream->context : this_thread.context;
    if (!context || call_traits[call->number].effect != EFFECT_WORK)
        return;
    if (!stream_is_legacy(call->stream))
        context->blocking_work_is_ahead |= !stream || stream->blocking;
    else if (call->number == CALL_cvCopy && call->may_defer)
        context->blocking_work_is_ahead = false;
}

void remote_before(const struct call *call)
{
    const uint64_t *word = (const uint64_t *)(call->message.bytes + bytes_to_skip(call));
    const uint64_t *end = (const uint64_t *)(call->message.bytes + call->message.size);
    bool may_wait = waits_for_memory(call);
    state_lock();
    for (struct allocation *named; (named = next_named(&word, end));) {
        may_wait |= named->span.size <= POLLED_REGION_BYTES;
        if (named->exposed)
            continue;
        struct allocation copy = *named;
        state_unlock();
        log_debug("%s exposes %zu bytes of host memory, by byte %zu of %zu",
                  call_traits[call->number].name, (size_t)copy.span.size,
                  (size_t)((const uint8_t *)(word - 1) - call->message.bytes), call->message.size);
        remote_expose((struct span){copy.device_start, copy.span.size});
        state_lock();
        named = allocation_find(copy.span.start);
        if (named && named->serial == copy.serial)
            named->exposed = true;
    }
    if (may_wait)
        suspect(call);
    note_blocking_work(call);
    state_unlock();
    if (call_traits[call->number].effect != EFFECT_QUERY)
        this_thread.channel->end.memory->starts++;
}
