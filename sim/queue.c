#include "queue.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "allocation.h"
#include "base/clock.h"
#include "base/log.h"
#include "module.h"
#include "os/thread.h"
#include "tool.h"

#define POLL_US 50

static const struct tool *_Atomic tool;
static CUstream known_streams;
static uint64_t last_ticket;
static pthread_cond_t work_finished = PTHREAD_COND_INITIALIZER;

struct work *work_new(CUresult (*run)(struct work *, CUcontext), CUgraphNodeType node_type,
                      size_t payload_size)
{
    struct work *work = must_allocate(sizeof *work + payload_size);
    work->run = run;
    work->node_type = node_type;
    work->payload_size = payload_size;
    return work;
}

struct work *work_duplicate(const struct work *work)
{
    size_t size = sizeof *work + work->payload_size;
    return memcpy(must_allocate(size), work, size);
}

CUstream queue_find_unused(void)
{
    for (CUstream stream = known_streams; stream; stream = stream->next_known)
        if (!stream->object.id && !stream->head)
            return stream;
    CUstream stream = must_allocate(sizeof *stream);
    pthread_cond_init(&stream->given_work, NULL);
    stream->next_known = known_streams;
    known_streams = stream;
    return stream;
}

static bool has_work_up_to(CUstream stream, uint64_t ticket)
{
    return stream->head && stream->head->ticket <= ticket;
}

static bool blocking_streams_are_past(CUcontext context, uint64_t ticket)
{
    for (CUstream other = known_streams; other; other = other->next_known)
        if (other->context == context && !(other->flags & CU_STREAM_NON_BLOCKING) &&
            has_work_up_to(other, ticket))
            return false;
    return true;
}

bool queue_is_empty(void)
{
    CUstream stream = known_streams;
    while (stream && !stream->head)
        stream = stream->next_known;
    return !stream;
}

bool queue_has_reached(struct position position)
{
    CUstream stream = position.stream;
    for (CUstream other = known_streams; position.whole_context && other; other = other->next_known)
        if (other->context == stream->context && has_work_up_to(other, position.ticket))
            return false;
    if (stream && stream == stream->context->legacy_stream)
        return blocking_streams_are_past(stream->context, position.ticket);
    return !stream || !has_work_up_to(stream, position.ticket);
}

static bool head_may_start(CUstream stream)
{
    CUstream legacy = stream->context->legacy_stream;
    uint64_t before = stream->head->ticket - 1;
    if (!queue_has_reached(stream->head->work->follows))
        return false;
    if (stream == legacy)
        return blocking_streams_are_past(stream->context, before);
    return stream->flags & CU_STREAM_NON_BLOCKING || !legacy || !has_work_up_to(legacy, before);
}

void culvert_sim_attach(const struct tool *attached)
{
    tool = attached;
}

static bool is_on_host(const uint8_t *address)
{
    const struct allocation *allocation = allocation_at((uintptr_t)address);
    return !allocation || allocation_is_on_host(allocation);
}

static struct tool_record *begin_record(CUstream stream, const struct work *work)
{
    uint32_t correlation = tool && work->run ? tool->queued() : 0;
    if (!correlation)
        return NULL;
    bool is_kernel = work->node_type == CU_GRAPH_NODE_TYPE_KERNEL;
    bool is_copy = work->node_type == CU_GRAPH_NODE_TYPE_MEMCPY;
    const char *name = is_kernel ? work->kernel.function->kernel->name : "";
    struct tool_record *record = must_allocate(sizeof *record + strlen(name) + 1);
    *record = (struct tool_record){.work = work,
                                   .correlation = correlation,
                                   .device = stream->context->device,
                                   .stream = (uint32_t)stream->object.id,
                                   .kernel_name = strcpy((char *)(record + 1), name),
                                   .is_from_host = is_copy && is_on_host(work->copy.from.start),
                                   .is_to_host = is_copy && is_on_host(work->copy.to.start)};
    return record;
}

static void run_head(CUstream stream)
{
    struct queued *head = stream->head;
    CUcontext context = stream->context;
    if (head->work->run && (!context->fault || head->work->runs_after_fault)) {
        pthread_mutex_unlock(&sim_lock);
        int64_t start = head->record ? clock_ns() : 0;
        CUresult fault = head->work->run(head->work, context);
        if (head->record) {
            head->record->start = start;
            head->record->end = clock_ns();
            tool->finished(head->record);
        }
        pthread_mutex_lock(&sim_lock);
        if (!context->fault)
            context->fault = fault;
    }
    stream->head = head->next;
    free(head->record);
    free(head->work);
    free(head);
    pthread_cond_broadcast(&work_finished);
}

static void *serve(void *argument)
{
    CUstream stream = argument;
    pthread_mutex_lock(&sim_lock);
    for (;;) {
        if (!stream->head)
            pthread_cond_wait(&stream->given_work, &sim_lock);
        else if (!head_may_start(stream))
            pthread_cond_wait(&work_finished, &sim_lock);
        else
            run_head(stream);
    }
    return NULL;
}

void queue_push(CUstream stream, struct work *work)
{
    struct queued *queued = must_allocate(sizeof *queued);
    queued->ticket = ++last_ticket;
    queued->work = work;
    queued->record = begin_record(stream, work);
    *(stream->head ? &stream->tail->next : &stream->head) = queued;
    stream->tail = queued;
    if (!stream->has_thread && !thread_start("sim-stream", serve, stream)) {
        log_error("the simulator cannot start a thread for a stream");
        abort();
    }
    stream->has_thread = true;
    pthread_cond_signal(&stream->given_work);
}

struct position queue_position(CUstream stream)
{
    return (struct position){.stream = stream, .ticket = last_ticket};
}

void queue_await(struct position position)
{
    while (!queue_has_reached(position))
        pthread_cond_wait(&work_finished, &sim_lock);
}

void queue_await_context(CUcontext context)
{
    uint64_t ticket = last_ticket;
    for (CUstream stream = known_streams; stream; stream = stream->next_known)
        while (stream->context == context && has_work_up_to(stream, ticket))
            pthread_cond_wait(&work_finished, &sim_lock);
}

bool queue_keep_waiting(CUcontext context)
{
    usleep(POLL_US);
    pthread_mutex_lock(&sim_lock);
    bool healthy = !context->fault && !context->ending;
    pthread_mutex_unlock(&sim_lock);
    return healthy;
}
