#include "client/api/context_ends.h"

#include "client/hostmem/fences.h"
#include "client/hostmem/host_pools.h"
#include "client/hostmem/loans.h"
#include "client/hostmem/pinned.h"
#include "client/hostmem/registered.h"
#include "client/hostmem/staging.h"
#include "client/rpc/spares.h"
#include "client/state/captures.h"
#include "client/state/events.h"
#include "client/state/functions.h"
#include "tables/export_tables.h"

// Every scope changes on both sides of the end, so nothing learnt meanwhile survives it.
static void forget_objects(struct context *context)
{
    state_lock();
    context->usable = false;
    streams_drop_all(context);
    events_drop_all(context);
    staging_drop_all(context);
    fences_drop_all(context);
    device_allocations_drop_all(context);
    functions_drop_all();
    for (enum scope scope = SCOPE_CONTEXT; scope < SCOPE_COUNT; scope++)
        scope_change(scope);
    state_unlock();
}

void context_before_end(struct context *context)
{
    context_storage_release(context->handle);
    spares_end_context();
    forget_objects(context);
}

void context_after_end(struct context *context)
{
    forget_objects(context);
    state_lock();
    captures_close_all(context);
    progress_end_context(context);
    state_unlock();
    loans_end_context(context);
    pinned_release_all(context);
    host_files_after_context_change();
    registrations_release_all(context);
}
