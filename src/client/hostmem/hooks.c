#include "client/hostmem/hooks.h"

#include "client/hostmem/loans.h"
#include "client/hostmem/mirror.h"
#include "client/hostmem/remote.h"
#include "client/hostmem/remote_copies.h"
#include "client/rpc/channels.h"

static void before_call(const struct call *call)
{
    enum effect effect = call_traits[call->number].effect;
    if (connection.remote)
        remote_expose_named(call);
    if (effect == EFFECT_QUERY)
        return;
    if (!call->thread->in_callback)
        loans_retire_launches();
    mirrors_push();
    if (!connection.remote)
        return;
    if (effect == EFFECT_WORK)
        uploads_recheck(&call->stream);
    call->thread->channel->end.memory->starts++;
}

static void after_call(const struct call *call, CUresult result)
{
    if (call_traits[call->number].effect != EFFECT_QUERY)
        mirrors_pull();
    if (connection.remote && result == CUDA_ERROR_ILLEGAL_ADDRESS)
        remote_explain_fault();
}

void host_memory_start(void)
{
    call_hook.before = before_call;
    call_hook.after = after_call;
    call_hook.users += connection.remote != NULL;
}

void host_memory_before_callback(void)
{
    mirrors_pull();
}

void host_memory_after_callback(void)
{
    mirrors_push_loans(ALL_ADDRESSES);
    uploads_recheck(NULL);
}
