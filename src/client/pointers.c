// Pointer attributes. The driver is asked once for each allocation, so every answer and the number
// of bytes it fills are the driver's own.
#include <stdlib.h>

#include "client/address_space.h"
#include "client/allocations.h"
#include "client/call.h"

#define NEVER_MAPPED PAGE_BYTES // stands for all memory that the driver does not know
#define HOST_BUFFER_IDS ((uint64_t)1 << 48)

struct answer {
    uint64_t value; // for the allocation's first byte
    uint16_t attribute;
    uint16_t result;
    uint8_t size;
    bool in_a_list;
};

struct pointer_answers {
    const struct context *context; // current when they were given
    size_t count;
    struct answer each[];
};

static struct pointer_answers *plain_answers;

static const struct answer *recall(const struct pointer_answers *known, unsigned attribute,
                                   bool in_a_list)
{
    for (size_t i = 0; known && known->context == this_thread.context && i < known->count; i++)
        if (known->each[i].attribute == attribute && known->each[i].in_a_list == in_a_list)
            return &known->each[i];
    return NULL;
}

static void remember(struct pointer_answers **known, const struct answer *answer)
{
    size_t count = *known && (*known)->context == this_thread.context ? (*known)->count : 0;
    struct pointer_answers *grown = realloc(*known, sizeof *grown + (count + 1) * sizeof *answer);
    if (!grown)
        return;
    *grown = (struct pointer_answers){this_thread.context, count + 1};
    grown->each[count] = *answer;
    *known = grown;
}

// The driver sees pinned and managed memory as parts of larger registered ranges.
static void correct_for_host(struct answer *answer, const struct allocation *allocation)
{
    bool managed = allocation->kind == KIND_MANAGED;
    switch (answer->attribute) {
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
        answer->value = allocation->span.start;
        break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
        answer->value = allocation->span.size;
        break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
        answer->value = HOST_BUFFER_IDS + allocation->serial;
        break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        answer->value = managed ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
        answer->value = managed;
        break;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
        answer->value = managed || allocation->synchronous;
        break;
    default:
        break;
    }
}

static CUresult deliver(const struct answer *answer, uint64_t offset, void *output)
{
    uint64_t value = answer->value;
    if (value && (answer->attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ||
                  answer->attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER))
        value += offset;
    if (answer->size == sizeof(uint32_t))
        memcpy(output, &value, sizeof(uint32_t));
    else
        memcpy(output, &value, answer->size);
    return answer->result;
}

static CUresult ask_driver(CUdeviceptr pointer, unsigned attribute, bool in_a_list, void *output)
{
    struct allocation found;
    bool indexed = allocation_describe(pointer, &found);
    bool plain = !indexed && !address_is_workers(pointer);
    uint64_t base = indexed ? found.span.start : plain && pointer ? NEVER_MAPPED : pointer;
    struct pointer_answer got;
    CUresult result = remote_cvPointerAttribute(
        kind_is_host(found.kind) ? found.device_start : base, attribute, in_a_list, &got);
    if (result)
        return result;
    struct answer answer = {got.value, (uint16_t)attribute, (uint16_t)got.result,
                            (uint8_t)(__builtin_popcountll(got.mask) / 8), in_a_list};
    if (!answer.result && kind_is_host(found.kind))
        correct_for_host(&answer, &found);
    const struct context *context = this_thread.context;
    if (may_shortcut() && (!context || context->usable)) {
        state_lock();
        struct allocation *now = allocation_find(pointer);
        if (now && now->serial == found.serial)
            remember(&now->answers, &answer);
        else if (plain && pointer)
            remember(&plain_answers, &answer);
        state_unlock();
    }
    return deliver(&answer, pointer - base, output);
}

// Delivers remembered answers until one is missing or is an error. Returns how many it delivered.
static unsigned answer_locally(CUdeviceptr pointer, const CUpointer_attribute *attributes,
                               void **outputs, unsigned count, bool in_a_list, CUresult *result)
{
    if (!may_shortcut() || !pointer)
        return 0;
    unsigned done = 0;
    state_lock();
    const struct allocation *allocation = allocation_find(pointer);
    const struct pointer_answers *known = allocation                    ? allocation->answers
                                          : address_is_workers(pointer) ? NULL
                                                                        : plain_answers;
    uint64_t offset = pointer - (allocation ? allocation->span.start : NEVER_MAPPED);
    for (const struct answer *answer; done < count && !*result && outputs[done] &&
                                      (answer = recall(known, attributes[done], in_a_list));)
        *result = deliver(answer, offset, outputs[done++]);
    state_unlock();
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
    CUresult result = remote_cuPointerSetAttribute(value, attribute, pointer);
    if (result)
        return result;
    state_lock();
    struct allocation *allocation = allocation_find(pointer);
    if (allocation) {
        allocation->synchronous = memcmp(value, &(int){0}, sizeof(int)) != 0;
        free(allocation->answers);
        allocation->answers = NULL;
    }
    state_unlock();
    return CUDA_SUCCESS;
}
