#include "client/cupti/functions.h"

#include "base/log.h"
#include "client/cupti/buffers.h"
#include "client/cupti/records.h"
#include "client/cupti/subscriber.h"
#include "client/state/contexts.h"
#include "cupti_names.h"

static CUptiResult refuse(void)
{
    return CUPTI_ERROR_NOT_SUPPORTED;
}

static CUptiResult client_cuptiGetVersion(uint32_t *version)
{
    if (!version)
        return CUPTI_ERROR_INVALID_PARAMETER;
    *version = CUPTI_API_VERSION;
    return CUPTI_SUCCESS;
}

static CUptiResult give_name(const char **output, const char *name)
{
    if (output)
        *output = name;
    return output && name ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_PARAMETER;
}

static CUptiResult client_cuptiGetResultString(CUptiResult result, const char **name)
{
#define AS_RESULT_NAME(result) [result] = #result,
    static const char *const names[] = {EACH_CUPTI_RESULT(AS_RESULT_NAME)};
    return give_name(name, (unsigned)result < COUNT_OF(names) ? names[result] : NULL);
}

static CUptiResult client_cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id,
                                               const char **name)
{
#define AS_RUNTIME_NAME(call) [CUPTI_RUNTIME_TRACE_CBID_##call] = #call,
    static const char *const names[] = {EACH_CUPTI_RUNTIME_CALL(AS_RUNTIME_NAME)};
    if (domain == CUPTI_CB_DOMAIN_RUNTIME_API)
        return give_name(name, id < COUNT_OF(names) ? names[id] : NULL);
    return give_name(name, domain == CUPTI_CB_DOMAIN_DRIVER_API ? driver_call_name(id) : NULL);
}

static CUptiResult client_cuptiGetDeviceId(CUcontext handle, uint32_t *device)
{
    if (!device)
        return CUPTI_ERROR_INVALID_PARAMETER;
    state_lock();
    const struct context *context = handle ? context_find(handle) : this_thread.context;
    state_unlock();
    if (context)
        *device = (uint32_t)context->device;
    return context ? CUPTI_SUCCESS : CUPTI_ERROR_INVALID_CONTEXT;
}

// Those that pass only tune CUPTI's own buffers, which are the worker's.
static CUptiResult client_cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t *size,
                                                    void *value)
{
    if (!size || !value)
        return CUPTI_ERROR_INVALID_PARAMETER;
    if ((unsigned)attribute <= CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_SIZE_DEVICE_GRAPHS)
        return CUPTI_SUCCESS;
    log_once(LOG_WARN, "CUPTI's activity attribute %d is not supported", attribute);
    return CUPTI_ERROR_NOT_SUPPORTED;
}

static CUptiResult client_cuptiEnableCallback(uint32_t is_on, CUpti_SubscriberHandle subscriber,
                                              CUpti_CallbackDomain domain, CUpti_CallbackId id)
{
    bool wanted_calls = subscriber_wants_calls();
    CUptiResult result = subscriber_enable(is_on, subscriber, domain, id);
    if (subscriber_wants_calls() != wanted_calls)
        records_follow_wishes();
    return result;
}

static CUptiResult client_cuptiEnableDomain(uint32_t is_on, CUpti_SubscriberHandle subscriber,
                                            CUpti_CallbackDomain domain)
{
    return client_cuptiEnableCallback(is_on, subscriber, domain, 0);
}

// The comparison in it checks the function's type against the header.
// clang-format off
#define FUNCTION(name) {#name, sizeof(name == client_##name) ? (void *)client_##name : NULL}
// clang-format on

static const struct {
    const char *name;
    void *function;
} functions[] = {
    FUNCTION(cuptiActivityDisable),
    FUNCTION(cuptiActivityEnable),
    FUNCTION(cuptiActivityEnableDriverApi),
    FUNCTION(cuptiActivityEnableRuntimeApi),
    FUNCTION(cuptiActivityFlushAll),
    FUNCTION(cuptiActivityGetNextRecord),
    FUNCTION(cuptiActivityGetNumDroppedRecords),
    FUNCTION(cuptiActivityPopExternalCorrelationId),
    FUNCTION(cuptiActivityPushExternalCorrelationId),
    FUNCTION(cuptiActivityRegisterCallbacks),
    FUNCTION(cuptiActivityRegisterTimestampCallback),
    FUNCTION(cuptiActivitySetAttribute),
    FUNCTION(cuptiEnableCallback),
    FUNCTION(cuptiEnableDomain),
    FUNCTION(cuptiFinalize),
    FUNCTION(cuptiGetCallbackName),
    FUNCTION(cuptiGetDeviceId),
    FUNCTION(cuptiGetResultString),
    FUNCTION(cuptiGetTimestamp),
    FUNCTION(cuptiGetVersion),
    FUNCTION(cuptiSetThreadIdType),
    FUNCTION(cuptiSubscribe),
    FUNCTION(cuptiUnsubscribe),
};

void *cupti_function(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(functions); i++)
        if (strcmp(functions[i].name, name) == 0)
            return functions[i].function;
    log_warn("%s is not supported: culvert passes on only a timeline of the GPU's work", name);
    return refuse;
}
