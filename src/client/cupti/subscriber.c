#include "client/cupti/subscriber.h"

#include "base/log.h"
#include "client/rpc/call.h"
#include "client/state/contexts.h"
#include "client/state/functions.h"

// As CUPTI lays out the arguments of a launch. A cooperative one has no `extra`.
struct launch_arguments {
    CUfunction function;
    unsigned sizes[7];
    uint64_t pointers[3];
};

static struct CUpti_Subscriber_st {
    _Atomic CUpti_CallbackFunc callback;
    void *_Atomic data;
} subscriber;
static atomic_bool enabled[CUPTI_DRIVER_TRACE_CBID_SIZE];

static void enable_all(bool is_on)
{
    for (size_t id = 0; id < COUNT_OF(enabled); id++)
        enabled[id] = is_on;
}

CUptiResult client_cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback,
                                  void *data)
{
    if (!handle || !callback)
        return CUPTI_ERROR_INVALID_PARAMETER;
    if (!atomic_compare_exchange_strong(&subscriber.callback, &(CUpti_CallbackFunc){0}, callback))
        return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    subscriber.data = data;
    *handle = &subscriber;
    return CUPTI_SUCCESS;
}

CUptiResult client_cuptiUnsubscribe(CUpti_SubscriberHandle handle)
{
    if (handle != &subscriber || !subscriber.callback)
        return CUPTI_ERROR_INVALID_PARAMETER;
    enable_all(false);
    subscriber.callback = NULL;
    return CUPTI_SUCCESS;
}

CUptiResult subscriber_enable(bool is_on, CUpti_SubscriberHandle handle,
                              CUpti_CallbackDomain domain, CUpti_CallbackId id)
{
    if (handle != &subscriber || !subscriber.callback)
        return CUPTI_ERROR_INVALID_PARAMETER;
    bool is_driver = domain == CUPTI_CB_DOMAIN_DRIVER_API;
    if (is_on && !is_driver && domain != CUPTI_CB_DOMAIN_RESOURCE) {
        log_once(LOG_WARN, "CUPTI's callbacks of domain %d are not supported", domain);
        return CUPTI_ERROR_NOT_SUPPORTED;
    }
    log_once(LOG_INFO, "of CUPTI's callbacks, only those of kernel launches are delivered");
    if (is_driver && !id)
        enable_all(is_on);
    else if (is_driver && id < COUNT_OF(enabled))
        enabled[id] = is_on;
    return CUPTI_SUCCESS;
}

bool subscriber_wants_calls(void)
{
    for (size_t id = 0; id < COUNT_OF(enabled); id++)
        if (enabled[id])
            return true;
    return false;
}

static const char *name_of(CUfunction function)
{
    state_lock();
    bool is_kernel = kernel_library(function);
    state_unlock();
    const char *name = NULL;
    if (is_kernel)
        rpc_cuKernelGetName(&name, (CUkernel)function);
    else
        rpc_cuFuncGetName(&name, function);
    return name;
}

void subscriber_tell(struct observed_call *call, CUpti_ApiCallbackSite site)
{
    CUpti_CallbackFunc callback = subscriber.callback;
    if (!callback || !call->is_kernel_launch || !enabled[call->driver_id])
        return;
    const uint64_t *given = call->arguments;
    struct launch_arguments plain = {(CUfunction)given[0],
                                     .pointers = {given[8], given[9], given[10]}};
    for (size_t i = 0; i < COUNT_OF(plain.sizes); i++)
        plain.sizes[i] = (unsigned)given[1 + i];
    bool has_config = call->runtime_id == CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernelExC_v11060;
    const struct context *context = this_thread.context;
    CUpti_CallbackData data = {
        .callbackSite = site,
        .functionName = call->name,
        .functionParams = has_config ? (const void *)given : &plain,
        .functionReturnValue = &call->result,
        .symbolName = name_of((CUfunction)given[has_config]),
        .context = context ? context->handle : NULL,
        .contextUid = context ? context->number : 0,
        .correlationData = &call->user_data,
        .correlationId = call->correlation,
    };
    callback(subscriber.data, CUPTI_CB_DOMAIN_DRIVER_API, call->driver_id, &data);
}
