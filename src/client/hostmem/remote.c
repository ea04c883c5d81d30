#include "client/hostmem/remote.h"

#include "base/log.h"
#include "base/settings.h"
#include "client/rpc/channels.h"
#include "coherence/scan.h"

// If the gateway is gone, the next call finds out.
void remote_tell(struct memory_command command)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct ring commands;
    struct remote_page *page = connection.remote;
    if (!page || !connection_started())
        return;
    pthread_mutex_lock(&lock);
    if (!commands.bytes)
        commands = (struct ring){&page->command_counters, page->commands, sizeof page->commands,
                                 .wait = &reply_wait};
    ring_write(&commands, &command, sizeof command);
    pthread_mutex_unlock(&lock);
}

void remote_expose(struct span span, bool for_kernels)
{
    if (connection.remote && span.size >= COSTLY_BYTES)
        log_once(LOG_WARN,
                 "the remote GPU may use %zu MiB of host memory directly, which makes every launch "
                 "and wait slow; keep it in device memory, and move it with plain copies",
                 (size_t)span.size / MIB);
    remote_tell((struct memory_command){COMMAND_EXPOSE, for_kernels, .span = span});
}

// The command goes first, since another thread that finds the record changed sends none.
void remote_expose_allocation(const struct allocation *allocation)
{
    if (!allocation->copy_only)
        return;
    remote_expose(allocation->span, true);
    state_lock();
    struct allocation *record = allocation_find(allocation->span.start);
    if (record && record->serial == allocation->serial)
        record->copy_only = false;
    state_unlock();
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
    case CALL_cuMemGetAddressRange_v2:
        return call->message.size;
    case CALL_cvCopy:
        return sizeof(struct request_header) + sizeof(struct linear_copy);
    default:
        return call_traits[call->number].remember ? call->message.size
                                                  : sizeof(struct request_header);
    }
}

static bool names_flags(const struct call *call)
{
    const char *name = call_traits[call->number].name;
    return strstr(name, "Value32") || strstr(name, "Value64") || strstr(name, "BatchMemOp");
}

void remote_expose_named(const struct call *call)
{
    const struct message *message = &call->message;
    uint64_t address;
    state_lock();
    for (size_t at = bytes_to_skip(call);
         (at = scan_for_address(message->bytes, message->size, at, host_allocations_hull,
                                &address)) < message->size;
         at += sizeof address) {
        const struct allocation *found = allocation_find(address);
        bool is_flag = found && names_flags(call);
        if (!found || !kind_is_host(found->kind) || found->internal ||
            !(found->copy_only || is_flag))
            continue;
        struct allocation named = *found;
        state_unlock();
        log_debug("byte %zu of %s points into host memory", at, call_traits[call->number].name);
        remote_expose_allocation(&named);
        if (is_flag)
            remote_tell((struct memory_command){COMMAND_FLAG, .span = {address, sizeof(uint32_t)}});
        state_lock();
    }
    state_unlock();
}

bool remote_is_strict(void)
{
    static const char *const modes[] = {"auto", "strict", NULL};
    static _Atomic int mode = -1;
    if (mode < 0)
        mode = setting_choice(SETTING_MIRROR, modes, 0);
    return mode;
}

void remote_explain_fault(void)
{
    state_lock();
    const struct allocation *at = allocation_first(0, UINT64_MAX);
    while (at && !at->copy_only)
        at = allocation_first(span_end(at->span), UINT64_MAX);
    state_unlock();
    if (at)
        log_once(LOG_ERROR,
                 "a kernel used an illegal address. If that was host memory whose address no call "
                 "had shown, set CULVERT_MIRROR=strict, which lets remote kernels reach all of it");
}
