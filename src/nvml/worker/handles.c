#include "nvml/worker/handles.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "nvml/worker/devices.h"

// A GPU's token follows from its index, so it also holds in the worker of a forked child. The
// others include this process's id, so that no other worker mistakes them for its own.
#define FIRST_GPU_TOKEN 0x1000U
#define TOKEN_STEP 16U

struct record {
    void *handle;
    uint64_t token;
    enum handle_kind kind;
};

static struct handle_map by_token;
static struct handle_map by_handle;
static uint64_t tokens_made;

void *handle_of(uint64_t token, enum handle_kind kind)
{
    uint64_t index = (token - FIRST_GPU_TOKEN) / TOKEN_STEP;
    if (kind == HANDLE_DEVICE && token % TOKEN_STEP == 0 && index < DEVICE_LIMIT)
        return offered_device((unsigned)index);
    const struct record *record = token ? handle_map_get(&by_token, token) : NULL;
    return record && record->kind == kind ? record->handle : NULL;
}

static struct record *add_record(void *handle, enum handle_kind kind)
{
    struct record *record = malloc(sizeof *record);
    if (!record)
        return NULL;
    *record =
        (struct record){handle, ((uint64_t)getpid() << 32) + ++tokens_made * TOKEN_STEP, kind};
    if (handle_map_put(&by_token, record->token, record) &&
        handle_map_put(&by_handle, (uintptr_t)handle, record))
        return record;
    handle_map_take(&by_token, record->token);
    free(record);
    return NULL;
}

void *token_of(void *handle, enum handle_kind kind)
{
    unsigned index;
    if (!handle)
        return NULL;
    if (kind == HANDLE_DEVICE && offered_index(handle, &index))
        return (void *)(uintptr_t)(FIRST_GPU_TOKEN + index * TOKEN_STEP);
    const struct record *record = handle_map_get(&by_handle, (uintptr_t)handle);
    if (!record || record->kind != kind) {
        handle_forget(handle);
        record = add_record(handle, kind);
    }
    return record ? (void *)(uintptr_t)record->token : NULL;
}

void handle_forget(void *handle)
{
    struct record *record = handle ? handle_map_take(&by_handle, (uintptr_t)handle) : NULL;
    if (record)
        free(handle_map_take(&by_token, record->token));
}
