#include "client/rpc/prefetch.h"

#include <stdlib.h>

#include "client/rpc/batch.h"
#include "client/rpc/launch_config.h"
#include "client/rpc/reply_cache.h"
#include "client/state/captures.h"
#include "client/state/functions.h"

#define GIVEN_HANDLE NULL // stands for the handle that an earlier step gives
#define SWEPT_CLUSTER_LIMIT 32

static struct message *add(struct batch *batch, enum call_number call, CUfunction handle,
                           uint32_t handle_word)
{
    return batch_add(batch,
                     (struct batch_step){.call = call, .handle_word = handle ? 0 : handle_word});
}

static void ask_layout(struct batch *batch, CUfunction handle, bool is_kernel)
{
    const uint64_t words[] = {(uintptr_t)handle, is_kernel, USUAL_PARAMETER_LIMIT,
                              sizeof(struct function_facts),
                              USUAL_PARAMETER_LIMIT * sizeof(struct parameter_place)};
    put_value(add(batch, CALL_cvDescribeFunction, handle, 1), words, sizeof words);
}

static uint64_t attribute_limit(void)
{
    return driver_is_after_13_0() ? CU_FUNC_ATTRIBUTE_MAX
                                  : CU_FUNC_ATTRIBUTE_DEVICE_NODE_UPDATE_SUPPORTED;
}

static void ask_function_attributes(struct batch *batch, CUfunction function)
{
    for (uint64_t attribute = 0; attribute < attribute_limit(); attribute++) {
        const uint64_t words[] = {attribute, (uintptr_t)function, sizeof(int)};
        put_value(add(batch, CALL_cuFuncGetAttribute, function, 2), words, sizeof words);
    }
}

static void ask_kernel_attributes(struct batch *batch, CUfunction kernel, uint32_t device)
{
    for (uint64_t attribute = 0; attribute < attribute_limit(); attribute++) {
        const uint64_t words[] = {attribute, (uintptr_t)kernel, device, sizeof(int)};
        put_value(add(batch, CALL_cuKernelGetAttribute, kernel, 2), words, sizeof words);
    }
}

static void ask_about_function(struct batch *batch, CUfunction function)
{
    ask_layout(batch, function, false);
    ask_function_attributes(batch, function);
}

// For a call that takes a handle and gives one.
static void ask_for_handle(struct batch *batch, enum call_number call, CUfunction from)
{
    const uint64_t words[] = {(uintptr_t)from, sizeof(CUfunction)};
    struct batch_step step = {.call = call, .gives_handle = true, .handle_word = !from};
    put_value(batch_add(batch, step), words, sizeof words);
}

// The first step loads the kernel into the current context. The program has not asked for that if
// it does not have the kernel yet.
static void ask_about_kernel(struct batch *batch, CUfunction kernel)
{
    ask_for_handle(batch, kernel ? CALL_cuKernelGetFunction : CALL_cvLoadIfIdle, kernel);
    ask_layout(batch, kernel, true);
    ask_kernel_attributes(batch, kernel, (uint32_t)this_thread.context->device);
    if (!kernel)
        ask_for_handle(batch, CALL_cuKernelGetFunction, GIVEN_HANDLE);
    ask_about_function(batch, GIVEN_HANDLE);
}

static void ask_name(struct batch *batch, CUfunction handle, bool is_kernel)
{
    const uint64_t words[] = {(uintptr_t)handle, sizeof(const char *)};
    put_value(add(batch, is_kernel ? CALL_cuKernelGetName : CALL_cuFuncGetName, handle, 1), words,
              sizeof words);
}

// cuBLAS asks about a grid of one cluster for each width in turn. False for any other question.
static bool ask_cluster_widths(struct batch *batch, CUfunction function, struct reader arguments)
{
    take_word(&arguments);
    uint64_t room = take_word(&arguments);
    const CUlaunchConfig *asked = take_blob(&arguments, sizeof *asked);
    const CUlaunchAttribute *only =
        asked && asked->numAttrs == 1 ? take_blob(&arguments, sizeof *only) : NULL;
    if (!only || room == BLOB_ABSENT || only->id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ||
        only->value.clusterDim.x != asked->gridDimX || asked->gridDimX - 1 >= SWEPT_CLUSTER_LIMIT)
        return false;
    CUlaunchAttribute cluster = *only;
    CUlaunchConfig config = *asked;
    config.attrs = &cluster;
    for (unsigned width = 1; width <= SWEPT_CLUSTER_LIMIT; width++) {
        const uint64_t words[] = {(uintptr_t)function, room};
        put_value(add(batch, CALL_cuOccupancyMaxActiveClusters, function, 1), words, sizeof words);
        config.gridDimX = cluster.value.clusterDim.x = width;
        put_launch_config(&batch->call, &config);
    }
    return true;
}

static CUfunction subject_of(struct batch_answer answer)
{
    if (answer.call == CALL_cuFuncGetAttribute || answer.call == CALL_cuKernelGetAttribute)
        take_word(&answer.arguments);
    return (CUfunction)take_word(&answer.arguments);
}

static void note_function(struct batch_answer answer, const void *owner)
{
    if (answer.call == CALL_cvDescribeFunction) {
        const struct function_facts *facts = take_blob(&answer.outputs, sizeof *facts);
        const struct parameter_place *places =
            take_blob(&answer.outputs, USUAL_PARAMETER_LIMIT * sizeof *places);
        if (facts && places)
            function_note(subject_of(answer), owner, facts,
                          facts->parameter_count <= USUAL_PARAMETER_LIMIT ? places : NULL);
    } else if (answer.call == CALL_cuKernelGetName || answer.call == CALL_cuFuncGetName) {
        const char *name = take_string(&answer.outputs);
        if (name)
            function_note_name(subject_of(answer), owner, name);
    }
}

// Ends the batch. `owner` is that of every function described.
static void keep_answers(struct batch *batch, const void *owner)
{
    struct batch_answer answer;
    struct reader steps = batch->steps;
    struct reader replies = batch->call.reply;
    state_lock();
    // A reply is remembered under its function's record, so the records come first.
    while (batch_next(batch, &answer))
        note_function(answer, owner);
    batch->steps = steps;
    batch->call.reply = replies;
    while (batch_next(batch, &answer))
        if (call_traits[answer.call].remember)
            cache_keep_answer(batch, &answer, subject_of(answer));
    state_unlock();
    batch_end(batch);
}

// Returns the handle that a step gave, if any.
static CUfunction learn(struct batch *batch, const void *owner)
{
    batch_send(batch);
    keep_answers(batch, owner);
    return (CUfunction)batch->handle;
}

static const void *library_of(CUfunction handle)
{
    state_lock();
    const void *library = kernel_library(handle);
    state_unlock();
    return library;
}

static bool plan_around(struct batch *batch, struct call *call)
{
    struct reader arguments = reader_of(&call->message, sizeof(struct request_header));
    switch (call->number) {
    case CALL_cuFuncGetAttribute:
        ask_about_function(batch, call->function);
        return true;
    case CALL_cuKernelGetAttribute:
        take_field(&arguments, 2 * sizeof(uint64_t)); // the attribute and the kernel
        uint32_t device = (uint32_t)take_word(&arguments);
        if (this_thread.context && device == (uint32_t)this_thread.context->device &&
            !captures_are_open())
            ask_about_kernel(batch, call->function);
        else
            ask_kernel_attributes(batch, call->function, device);
        return true;
    case CALL_cuKernelGetFunction:
        if (this_thread.context)
            ask_about_kernel(batch, call->function);
        return this_thread.context;
    case CALL_cuOccupancyMaxActiveClusters:
        return ask_cluster_widths(batch, call->function, arguments);
    default:
        return false;
    }
}

bool prefetch_around(struct call *call)
{
    if (!call->function || !may_shortcut())
        return false;
    struct batch batch;
    batch_begin(&batch);
    if (!plan_around(&batch, call))
        return false;
    learn(&batch, library_of(call->function));
    return true;
}

static void prefetch_name(CUfunction handle, bool is_kernel)
{
    struct batch batch;
    batch_begin(&batch);
    ask_name(&batch, handle, is_kernel);
    learn(&batch, NULL);
}

static void prefetch_for_launch(CUfunction handle, bool is_kernel)
{
    if (!this_thread.context)
        return;
    struct batch batch;
    batch_begin(&batch);
    if (is_kernel)
        ask_about_kernel(&batch, handle);
    else
        ask_about_function(&batch, handle);
    learn(&batch, library_of(handle));
}

bool prefetch_module_function(CUfunction *function, CUmodule module, const char *name,
                              const void *owner)
{
    if (!function || !name || !may_shortcut())
        return false;
    struct batch batch;
    batch_begin(&batch);
    struct message *message = batch_add(
        &batch, (struct batch_step){.call = CALL_cuModuleGetFunction, .gives_handle = true});
    put_word(message, (uintptr_t)module);
    put_room(message, function, sizeof(CUfunction));
    put_string(message, name);
    ask_about_function(&batch, GIVEN_HANDLE);
    CUfunction found = learn(&batch, owner);
    if (found)
        *function = found;
    return found;
}

// Runtimes and libraries look a kernel up when they are about to launch it. The guess is made again
// only if a first launch has followed the last one. Needs the state lock.
static bool expects_launch(void)
{
    static uint64_t first_launches = UINT64_MAX;
    const struct context *context = this_thread.context;
    bool has_launched = first_launches != clocks.scopes[SCOPE_LIMITS];
    first_launches = clocks.scopes[SCOPE_LIMITS];
    return has_launched && connection.remote && may_shortcut() && context && context->usable &&
           !context->green && !captures_are_open() && !this_thread.in_callback;
}

struct message *prefetch_begin_before_launch(struct batch *batch, enum call_number call)
{
    state_lock();
    bool is_expected = expects_launch();
    state_unlock();
    if (!is_expected)
        return NULL;
    batch_begin(batch);
    batch->call.number = CALL_cvCallAndBatch;
    return batch_add(batch, (struct batch_step){.call = call, .gives_handle = true});
}

// Sends the batch, whose last step gives a kernel of the library, or of the one that is loaded.
static CUkernel learn_kernel(struct batch *batch, CUlibrary *library)
{
    ask_name(batch, GIVEN_HANDLE, true);
    ask_about_kernel(batch, GIVEN_HANDLE);
    batch_send(batch);
    struct batch_answer answer;
    if (!*library && batch_next(batch, &answer))
        *library = (CUlibrary)batch->handle;
    CUkernel kernel = batch_next(batch, &answer) ? (CUkernel)batch->handle : NULL;
    state_lock();
    kernels_note(&kernel, kernel != NULL, *library);
    state_unlock();
    keep_answers(batch, *library);
    return kernel;
}

CUlibrary prefetch_first_kernel(struct batch *batch, CUkernel *kernel)
{
    const uint64_t words[] = {1, 0, sizeof(CUkernel), 0}; // room for one
    struct batch_step step = {CALL_cuLibraryEnumerateKernels, true, .handle_word = 2};
    put_value(batch_add(batch, step), words, sizeof words);
    CUlibrary library = NULL;
    *kernel = learn_kernel(batch, &library);
    return library;
}

CUkernel prefetch_library_kernel(CUlibrary library, const char *name)
{
    struct batch batch;
    struct message *message = prefetch_begin_before_launch(&batch, CALL_cuLibraryGetKernel);
    if (!message)
        return NULL;
    put_word(message, (uintptr_t)library);
    put_word(message, sizeof(CUkernel));
    put_string(message, name);
    return learn_kernel(&batch, &library);
}

// The caller frees `places`, whatever the result.
static CUresult describe(CUfunction handle, bool is_kernel, struct function_facts *facts,
                         struct parameter_place **places)
{
    *facts = (struct function_facts){.parameter_count = USUAL_PARAMETER_LIMIT};
    CUresult result = handle ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
    for (size_t capacity = 0; !result && capacity < facts->parameter_count;) {
        capacity = facts->parameter_count;
        free(*places);
        *places = capacity <= MIB ? malloc(capacity * sizeof **places) : NULL;
        result = *places ? rpc_cvDescribeFunction(handle, is_kernel, facts, *places, capacity)
                         : CUDA_ERROR_OUT_OF_MEMORY;
    }
    return result;
}

static const struct function *find_with_layout(CUfunction handle)
{
    const struct function *function = function_find(handle);
    return function && function->has_layout ? function : NULL;
}

const struct function *function_find_or_describe(CUfunction handle, CUresult *error)
{
    const struct function *function = find_with_layout(handle);
    if (function)
        return function;
    bool is_kernel = kernel_library(handle);
    struct function_facts facts;
    struct parameter_place *places = NULL;
    state_unlock();
    CUresult result = describe(handle, is_kernel, &facts, &places);
    state_lock();
    if (!result)
        function_note(handle, NULL, &facts, places);
    free(places);
    function = find_with_layout(handle);
    if (error && !function)
        *error = result ? result : CUDA_ERROR_OUT_OF_MEMORY;
    return function;
}

static void ask_unlocked(void (*prefetch)(CUfunction, bool), CUfunction handle)
{
    if (!handle || !may_shortcut())
        return;
    bool is_kernel = kernel_library(handle);
    state_unlock();
    prefetch(handle, is_kernel);
    state_lock();
}

const struct function *function_identify(CUfunction handle)
{
    const struct function *function = function_find(handle);
    if (function)
        return function;
    ask_unlocked(prefetch_name, handle);
    function = function_find(handle);
    return function ? function : function_find_or_describe(handle, NULL);
}

const struct function *function_prepare_launch(CUfunction handle, CUresult *error)
{
    const struct function *function = find_with_layout(handle);
    if (function)
        return function;
    if (!captures_are_open())
        ask_unlocked(prefetch_for_launch, handle);
    return function_find_or_describe(handle, error);
}
