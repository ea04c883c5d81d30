// A launch of a new shape waits for the driver's verdict; later ones like it are deferred.
#include "client/api/codecs.h"
#include "client/api/functions.h"
#include "client/rpc/prefetch.h"
#include "client/rpc/reply_cache.h"
#include "client/state/captures.h"

#define DEFERRED_ATTRIBUTE_LIMIT 8
#define GRID_X_LIMIT 0x7fffffffU // the same on every device that CUDA 13 supports
#define GRID_YZ_LIMIT 0xffffU

// Everything that decides whether the driver accepts a launch, besides the function's attributes.
struct shape {
    CUfunction function;
    uint64_t arguments; // their form and size
    uint32_t block[3];
    uint32_t shared_bytes;
    uint32_t grid[3]; // zero unless it matters beyond its limits
    uint32_t attribute_count;
    struct shape_attribute {
        uint32_t id;
        uint32_t value[3];
    } attributes[DEFERRED_ATTRIBUTE_LIMIT];
};

// False if a launch with this configuration must wait.
static bool outline(struct shape *shape, const CUlaunchConfig *config, bool *grid_matters)
{
    *shape = (struct shape){.block = {config->blockDimX, config->blockDimY, config->blockDimZ},
                            .shared_bytes = config->sharedMemBytes,
                            .attribute_count = config->numAttrs};
    if (config->numAttrs > DEFERRED_ATTRIBUTE_LIMIT || (config->numAttrs && !config->attrs))
        return false;
    for (unsigned i = 0; i < config->numAttrs; i++) {
        const CUlaunchAttribute *attribute = &config->attrs[i];
        size_t size = plain_value_size(attribute->id);
        if (size == UNKNOWN_SIZE)
            return false;
        shape->attributes[i].id = attribute->id;
        memcpy(shape->attributes[i].value, &attribute->value, size);
        *grid_matters |=
            size == sizeof shape->attributes[i].value ||
            (attribute->id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && attribute->value.cooperative);
    }
    return config->gridDimX - 1 < GRID_X_LIMIT && config->gridDimY - 1 < GRID_YZ_LIMIT &&
           config->gridDimZ - 1 < GRID_YZ_LIMIT;
}

static bool needs_clusters(CUfunction function)
{
    int width = 1;
    return function_attribute(function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, &width) || width;
}

static void return_device_nodes(struct call *call, const CUlaunchConfig *config)
{
    const CUlaunchAttribute *got = take_blob(&call->reply, config->numAttrs * sizeof *got);
    for (unsigned i = 0; got && i < config->numAttrs; i++)
        if (got[i].id == CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE)
            config->attrs[i].value = got[i].value;
}

// The event that the launch records, whose earlier uses it must follow.
static CUevent event_of(const CUlaunchConfig *config)
{
    for (unsigned i = 0; config->attrs && i < config->numAttrs; i++) {
        const CUlaunchAttribute *attribute = &config->attrs[i];
        if (attribute->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT)
            return attribute->value.programmaticEvent.event;
        if (attribute->id == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT)
            return attribute->value.launchCompletionEvent.event;
    }
    return NULL;
}

// A captured launch does not run, so its success proves only that another will be captured.
static struct cache_key key_of(const struct shape *shape, enum call_number number,
                               const struct function *function, bool is_captured)
{
    return cache_key_make(number, SCOPE_FUNCTION, function_settings(function) + is_captured, shape,
                          offsetof(struct shape, attributes) +
                              shape->attribute_count * sizeof *shape->attributes);
}

// Leaves the shape with its grid, unless it is known to be good with any.
static bool was_accepted(struct shape *shape, const struct cache_key *key, const uint32_t grid[3],
                         bool grid_matters)
{
    memset(shape->grid, 0, sizeof shape->grid);
    if (!grid_matters && cache_has(key))
        return true;
    memcpy(shape->grid, grid, sizeof shape->grid);
    return cache_has(key);
}

static CUresult launch(enum call_number number, CUfunction handle, const CUlaunchConfig *config,
                       void **listed, void **extra)
{
    if (!connection_started())
        return CUDA_ERROR_NOT_INITIALIZED;
    struct call call;
    call_begin(&call, number);
    call.stream = config->hStream;
    call.event = event_of(config);
    put_word(&call.message, (uintptr_t)handle);
    put_launch_config(&call, config);

    struct shape shape;
    bool grid_matters = number == CALL_cuLaunchCooperativeKernel;
    bool plain = outline(&shape, config, &grid_matters);
    const uint32_t grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
    shape.function = handle;
    struct cache_key key = {0};
    struct cache_key captured_key = {0};
    state_lock();
    const struct function *function =
        handle ? function_prepare_launch(handle, &call.refusal) : NULL;
    shape.arguments = put_arguments_of(&call, function, listed, extra);
    plain = plain && function && function_is_settled(function);
    if (plain) {
        key = key_of(&shape, number, function, false);
        call.may_defer = was_accepted(&shape, &key, grid, grid_matters);
    }
    if (plain && captures_are_open()) {
        captured_key = key_of(&shape, number, function, true);
        if (!call.may_defer)
            call.may_defer = call.only_if_captured =
                was_accepted(&shape, &captured_key, grid, grid_matters);
        call.outline = hash_bytes(key.stamp, key.bytes, key.size);
        call.launch_kind = number;
        for (unsigned i = 0; i < shape.attribute_count; i++)
            call.launch_kind = hash_word(call.launch_kind, shape.attributes[i].id) | 1;
    }
    state_unlock();

    CUresult result = call_send(&call);
    if (!result && !call.deferred)
        return_device_nodes(&call, config);
    bool is_news = !result && (call.is_captured ? !call.may_defer && captured_key.bytes
                                                : !call.may_be_captured &&
                                                      (!call.may_defer || call.only_if_captured));
    if (is_news && plain) {
        if (connection.shortcuts && !grid_matters && !needs_clusters(handle))
            memset(shape.grid, 0, sizeof shape.grid);
        cache_store(call.is_captured ? &captured_key : &key, NULL, 0);
    }
    if (is_news && !call.is_captured) {
        state_lock();
        clocks.scopes[SCOPE_LIMITS]++;
        state_unlock();
    }
    return call_end(&call, result);
}

CUresult client_cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                               unsigned grid_z, unsigned block_x, unsigned block_y,
                               unsigned block_z, unsigned shared_bytes, CUstream stream,
                               void **listed, void **extra)
{
    CUlaunchConfig config = {grid_x,  grid_y,       grid_z, block_x, block_y,
                             block_z, shared_bytes, stream, NULL,    0};
    return launch(CALL_cuLaunchKernel, function, &config, listed, extra);
}

CUresult client_cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                                          unsigned grid_z, unsigned block_x, unsigned block_y,
                                          unsigned block_z, unsigned shared_bytes, CUstream stream,
                                          void **listed)
{
    CUlaunchConfig config = {grid_x,  grid_y,       grid_z, block_x, block_y,
                             block_z, shared_bytes, stream, NULL,    0};
    return launch(CALL_cuLaunchCooperativeKernel, function, &config, listed, NULL);
}

CUresult client_cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **listed,
                                 void **extra)
{
    return config ? launch(CALL_cuLaunchKernelEx, function, config, listed, extra)
                  : CUDA_ERROR_INVALID_VALUE;
}
