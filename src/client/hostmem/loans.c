#include "client/hostmem/loans.h"

#include <stdlib.h>

#include "base/handle_map.h"
#include "base/log.h"
#include "client/hostmem/mirror.h"
#include "client/hostmem/ranges.h"
#include "client/hostmem/remote.h"
#include "client/state/address_space.h"
#include "client/state/streams.h"
#include "protocol/layout.h"

#define USUAL_COPY_COUNT 16

struct loan {
    struct loan *next;
    struct span bytes;
    enum use use;
    CUgraphNode node;
    const struct context *context;
    struct position end; // of a launch
};

pthread_mutex_t registration_lock = PTHREAD_MUTEX_INITIALIZER;

static atomic_bool any_was_made;

// The layout lock guards these.
static struct handle_map loans_of_graphs;
static struct loan *_Atomic launches;

static CUresult borrow(struct loan **loans, struct span bytes, enum use use)
{
    struct loan *loan = malloc(sizeof *loan);
    CUresult result =
        loan ? ranges_hold(pages_of(bytes.start, bytes.size), use, (struct source){.file = -1})
             : CUDA_ERROR_OUT_OF_MEMORY;
    if (result) {
        free(loan);
        return result;
    }
    *loan = (struct loan){*loans, bytes, use, .context = this_thread.context};
    *loans = loan;
    return CUDA_SUCCESS;
}

static void end_first(struct loan **loans)
{
    struct loan *loan = *loans;
    *loans = loan->next;
    ranges_release(pages_of(loan->bytes.start, loan->bytes.size), loan->use);
    free(loan);
}

void loans_end(struct loan **loans)
{
    while (*loans)
        end_first(loans);
}

CUresult loans_add(struct loan **loans, struct span bytes)
{
    if (bytes.start >= USER_ADDRESS_LIMIT || bytes.size > USER_ADDRESS_LIMIT - bytes.start)
        return CUDA_ERROR_INVALID_VALUE;
    any_was_made = true;
    pthread_mutex_lock(&registration_lock);
    CUresult result = borrow(loans, bytes, USE_LOAN);
    if (!result)
        remote_expose(bytes, false);
    pthread_mutex_unlock(&registration_lock);
    if (result ? result != CUDA_ERROR_ALREADY_MAPPED : ranges_worker_address(bytes, false))
        return result;
    log_error("a graph copies pageable memory at an address that the worker uses itself; copy "
              "pinned memory instead, or turn address randomisation on");
    return CUDA_ERROR_NOT_SUPPORTED;
}

// Only the driver knows what captures, clones and edits have left in a graph.
CUresult loans_add_graph(struct loan **loans, CUgraph graph)
{
    struct copied_memory *copies = NULL;
    size_t count = any_was_made ? USUAL_COPY_COUNT : 0;
    CUresult result = CUDA_SUCCESS;
    for (size_t capacity = 0; !result && count > capacity;) {
        free(copies);
        if (!(copies = calloc(capacity = count, sizeof *copies)))
            result = CUDA_ERROR_OUT_OF_MEMORY;
        else if (rpc_cvListPageableCopies(graph, copies, capacity, &count))
            count = 0; // the call that uses the graph says what is wrong with it
    }
    for (size_t i = 0; !result && i < count; i++)
        if (!address_is_workers(copies[i].bytes.start) &&
            !(result = loans_add(loans, copies[i].bytes)))
            (*loans)->node = (CUgraphNode)copies[i].node;
    free(copies);
    return result;
}

CUresult loans_settle(struct loan *loans, CUresult result, CUgraphExec executable, CUgraphNode node)
{
    if (result || !any_was_made || !executable) {
        loans_end(&loans);
        return result;
    }
    struct loan **link = &loans;
    for (; *link; link = &(*link)->next)
        (*link)->node = node ? node : (*link)->node;
    pthread_mutex_lock(&layout_lock);
    for (*link = handle_map_take(&loans_of_graphs, (uintptr_t)executable); *link;) {
        if (!node || (*link)->node == node)
            end_first(link);
        else
            link = &(*link)->next;
    }
    if (loans && !handle_map_put(&loans_of_graphs, (uintptr_t)executable, loans))
        result = CUDA_ERROR_OUT_OF_MEMORY;
    pthread_mutex_unlock(&layout_lock);
    return result;
}

struct loan *loans_begin_launch(CUgraphExec executable, CUresult *error)
{
    struct loan *loans = NULL;
    if (!any_was_made || !executable)
        return NULL;
    pthread_mutex_lock(&layout_lock);
    for (const struct loan *at = handle_map_get(&loans_of_graphs, (uintptr_t)executable);
         at && !*error; at = at->next)
        if (!(*error = borrow(&loans, at->bytes, USE_LAUNCH)))
            mirrors_push_loans(at->bytes);
    pthread_mutex_unlock(&layout_lock);
    return loans;
}

void loans_end_launch(struct loan *loans, CUstream stream)
{
    if (!loans)
        return;
    struct loan **link = &loans;
    state_lock();
    for (; *link; link = &(*link)->next)
        (*link)->end = stream_position(stream_find(stream));
    state_unlock();
    pthread_mutex_lock(&layout_lock);
    *link = launches;
    launches = loans;
    pthread_mutex_unlock(&layout_lock);
}

// The reply that told of a launch's end has brought what it wrote.
void loans_retire_launches(void)
{
    if (!launches)
        return;
    pthread_mutex_lock(&layout_lock);
    struct loan *rest = launches;
    for (struct loan **link = &rest; *link;) {
        state_lock();
        bool has_finished = position_is_reached((*link)->end);
        state_unlock();
        if (has_finished)
            end_first(link);
        else
            link = &(*link)->next;
    }
    launches = rest;
    pthread_mutex_unlock(&layout_lock);
}

static bool end_if_in(void *value, void *context)
{
    struct loan *loans = value;
    if (loans->context != context)
        return false;
    loans_end(&loans);
    return true;
}

void loans_end_context(const struct context *context)
{
    pthread_mutex_lock(&layout_lock);
    handle_map_sweep(&loans_of_graphs, end_if_in, (void *)context);
    pthread_mutex_unlock(&layout_lock);
    loans_retire_launches();
}
