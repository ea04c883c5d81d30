// Pointer attributes. The driver is asked once for each allocation, or once for all of a kind, so
// every answer and the number of bytes it fills are the driver's own.
#include <stdlib.h>

#include "client/hostmem/pinned.h"
#include "client/rpc/call.h"
#include "client/state/address_space.h"
#include "client/state/allocations.h"

#define NEVER_MAPPED PAGE_BYTES // stands for all memory that the driver does not know
#define OWN_BUFFER_IDS ((uint64_t)1 << 48)
#define ATTRIBUTE_LIMIT (CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE + 1)

// Alike for all plain, all pinned or all managed allocations of one context.
#define COMMON_ATTRIBUTES                                                                          \
    (1 << CU_POINTER_ATTRIBUTE_CONTEXT | 1 << CU_POINTER_ATTRIBUTE_MEMORY_TYPE |                   \
     1 << CU_POINTER_ATTRIBUTE_DEVICE_POINTER | 1 << CU_POINTER_ATTRIBUTE_HOST_POINTER |           \
     1 << CU_POINTER_ATTRIBUTE_IS_MANAGED | 1 << CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)

struct answer {
    uint64_t value;
    uint16_t attribute;
    uint16_t result;
    uint8_t size;
    bool known;
};

struct pointer_answers {
    const struct context *context;          // current when they were given
    struct answer each[2][ATTRIBUTE_LIMIT]; // singly, and in a list
};

static struct pointer_answers *plain_answers;

// Where the answer belongs. A null allocation is memory that the driver does not know.
static struct pointer_answers **home_of(struct allocation *allocation, unsigned attribute)
{
    if (!allocation)
        return &plain_answers;
    enum memory_kind kind = allocation->kind;
    if (COMMON_ATTRIBUTES >> attribute & 1 && !allocation->imported && allocation->context &&
        (kind == KIND_DEVICE || kind == KIND_PINNED || kind == KIND_MANAGED))
        return &allocation->context->common_answers[(kind != KIND_DEVICE) + (kind == KIND_MANAGED)];
    return &allocation->answers;
}

static void remember(struct allocation *allocation, bool in_a_list, struct answer answer)
{
    struct pointer_answers **home = home_of(allocation, answer.attribute);
    if (!*home && !(*home = calloc(1, sizeof **home)))
        return;
    if ((*home)->context != this_thread.context)
        **home = (struct pointer_answers){.context = this_thread.context};
    (*home)->each[in_a_list][answer.attribute] = answer;
}

// The driver sees pinned and managed memory as parts of larger registered ranges.
static void correct_for_host(struct answer *answer, const struct allocation *allocation)
{
    bool managed = allocation->kind == KIND_MANAGED;
    switch (answer->attribute) {
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        answer->value = allocation->span.start;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        answer->value = allocation->span.size;
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        answer->value = OWN_BUFFER_IDS + allocation->serial;
        break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        answer->value = managed ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
        answer->value = (uintptr_t)allocation->host_pool;
        break;
    case CU_POINTER_ATTRIBUTE_CONTEXT:
        answer->value = allocation->context ? answer->value : 0;
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        answer->value = managed;
        break;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        answer->value = allocation->synchronous;
        break;
    default:
        break;
    }
}

// An address that the driver gave for another pointer tells only that there is one.
static inline CUresult deliver(const struct answer *answer, const struct allocation *allocation,
                               CUdeviceptr pointer, void *output)
{
    uint64_t value = answer->value;
    if (value && answer->attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER)
        value = pointer;
    if (value && answer->attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
        value = allocation && kind_is_host(allocation->kind)
                    ? allocation->device_start + (pointer - allocation->span.start)
                    : pointer;
    if (answer->size == sizeof(uint64_t))
        memcpy(output, &value, sizeof(uint64_t));
    else if (answer->size == sizeof(uint32_t))
        memcpy(output, &value, sizeof(uint32_t));
    else if (answer->size)
        memcpy(output, &value, answer->size);
    return answer->result;
}

// The driver does not know memory that no context pins yet. False for any other memory.
static bool answer_for_orphan(struct answer *answer, CUdeviceptr pointer)
{
    static const uint8_t sizes[ATTRIBUTE_LIMIT] = {
        [CU_POINTER_ATTRIBUTE_CONTEXT] = 8,          [CU_POINTER_ATTRIBUTE_MEMORY_TYPE] = 4,
        [CU_POINTER_ATTRIBUTE_DEVICE_POINTER] = 8,   [CU_POINTER_ATTRIBUTE_HOST_POINTER] = 8,
        [CU_POINTER_ATTRIBUTE_BUFFER_ID] = 8,        [CU_POINTER_ATTRIBUTE_IS_MANAGED] = 4,
        [CU_POINTER_ATTRIBUTE_RANGE_START_ADDR] = 8, [CU_POINTER_ATTRIBUTE_RANGE_SIZE] = 8,
        [CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE] = 8};
    state_lock();
    const struct allocation *found = allocation_find(pointer);
    bool is_orphan = found && pinned_is_orphan(found);
    state_unlock();
    if (is_orphan && answer->attribute < ATTRIBUTE_LIMIT && sizes[answer->attribute])
        *answer = (struct answer){pointer, answer->attribute, .size = sizes[answer->attribute]};
    return is_orphan;
}

static CUresult ask_driver(CUdeviceptr pointer, unsigned attribute, bool in_a_list, void *output)
{
    struct allocation found;
    bool plain = !allocation_describe(pointer, &found) && pointer && !address_is_workers(pointer);
    uint64_t asked = kind_is_host(found.kind) ? found.copy_start : plain ? NEVER_MAPPED : pointer;
    struct pointer_answer got;
    CUresult result = rpc_cvPointerAttribute(asked, attribute, in_a_list, &got);
    if (result)
        return result;
    struct answer answer = {got.value, (uint16_t)attribute, (uint16_t)got.result,
                            (uint8_t)(__builtin_popcountll(got.mask) / 8), true};
    bool is_orphan = kind_is_host(found.kind) && answer_for_orphan(&answer, pointer);
    if (!answer.result && kind_is_host(found.kind))
        correct_for_host(&answer, &found);
    if (!answer.result && found.was_spare && attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID)
        answer.value = OWN_BUFFER_IDS + found.serial;
    const struct context *context = this_thread.context;
    if (attribute < ATTRIBUTE_LIMIT && !is_orphan && may_shortcut() &&
        (!context || context->usable)) {
        state_lock();
        struct allocation *now = allocation_find(pointer);
        // What another context may do with device memory changes with peer and pool access.
        if (now ? now->serial == found.serial &&
                      (kind_is_host(now->kind) || (context && now->context == context))
                : plain)
            remember(now, in_a_list, answer);
        state_unlock();
    }
    return deliver(&answer, &found, pointer, output);
}

// Delivers remembered answers until one is missing or is an error. Returns how many it delivered.
static unsigned answer_locally(CUdeviceptr pointer, const CUpointer_attribute *attributes,
                               void **outputs, unsigned count, bool in_a_list, CUresult *result)
{
    if (!may_shortcut() || !pointer)
        return 0;
    const struct context *context = this_thread.context;
    unsigned done = 0;
    CUresult outcome = CUDA_SUCCESS;
    state_lock();
    bool is_plain = is_plain_memory(pointer, 1); // then the common answers need no record
    struct allocation *allocation = is_plain ? NULL : allocation_find(pointer);
    bool is_known = is_plain || allocation || !address_is_workers(pointer);
    for (; is_known && !outcome && done < count && attributes[done] < ATTRIBUTE_LIMIT; done++) {
        unsigned attribute = attributes[done];
        bool needs_record = !is_plain || !(COMMON_ATTRIBUTES >> attribute & 1);
        if (needs_record && is_plain)
            allocation = allocation_find(pointer);
        const struct pointer_answers *known =
            needs_record ? *home_of(allocation, attribute) : context->common_answers[0];
        if (!known || known->context != context || !known->each[in_a_list][attribute].known ||
            !outputs[done])
            break;
        outcome = deliver(&known->each[in_a_list][attribute], allocation, pointer, outputs[done]);
    }
    state_unlock();
    *result = outcome;
    return done;
}

static CUresult query(CUdeviceptr pointer, const CUpointer_attribute *attributes, void **outputs,
                      unsigned count, bool in_a_list)
{
    CUresult result = connection_check();
    if (!result && (!count || !attributes || !outputs))
        return CUDA_ERROR_INVALID_VALUE;
    unsigned done = answer_locally(pointer, attributes, outputs, count, in_a_list, &result);
    for (; done < count && !result; done++) {
        if (!outputs[done] || (unsigned)attributes[done] > UINT16_MAX)
            result = CUDA_ERROR_INVALID_VALUE;
        else if (attributes[done] == CU_POINTER_ATTRIBUTE_P2P_TOKENS)
            result = REFUSE("CU_POINTER_ATTRIBUTE_P2P_TOKENS", "the memory is the worker's");
        else
            result = ask_driver(pointer, attributes[done], in_a_list, outputs[done]);
    }
    return result;
}

CUresult client_cuPointerGetAttribute(void *output, CUpointer_attribute attribute,
                                      CUdeviceptr pointer)
{
    return query(pointer, &attribute, &output, 1, false);
}

CUresult client_cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes,
                                       void **outputs, CUdeviceptr pointer)
{
    return query(pointer, attributes, outputs, count, true);
}

CUresult client_cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
                                      CUdeviceptr pointer)
{
    // The driver would set it for a whole slab of host memory.
    struct allocation found;
    if (!value)
        return rpc_cuPointerSetAttribute(value, attribute, pointer);
    bool is_host = attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS &&
                   allocation_describe(pointer, &found) && kind_is_host(found.kind);
    CUresult result =
        is_host ? connection_check() : rpc_cuPointerSetAttribute(value, attribute, pointer);
    if (result)
        return result;
    state_lock();
    struct allocation *allocation = allocation_find(pointer);
    if (allocation) {
        allocation_set_synchronous(allocation, memcmp(value, &(int){0}, sizeof(int)) != 0);
        free(allocation->answers);
        allocation->answers = NULL;
    }
    state_unlock();
    return CUDA_SUCCESS;
}
