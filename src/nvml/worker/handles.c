#include "nvml/worker/handles.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/handle_map.h"

// A GPU's id follows from its index, so it also holds in the worker of a forked child. The
// others include this process's id, so that no other worker mistakes them for its own.
#define FIRST_GPU_ID 0x1000U
#define ID_STEP 16U

struct record {
    void *handle;
    uint64_t id;
    enum handle_kind kind;
};

static struct handle_map by_id;
static struct handle_map by_handle;
static uint64_t ids_made;

struct offer offers[DEVICE_LIMIT];
unsigned offer_count;

nvmlDevice_t offered_device(unsigned index)
{
    return index < offer_count && !offers[index].outcome ? offers[index].device : NULL;
}

bool offered_index(nvmlDevice_t device, unsigned *index)
{
    for (unsigned i = 0; device && i < offer_count; i++) {
        if (offered_device(i) == device) {
            *index = i;
            return true;
        }
    }
    return false;
}

void *handle_of(uint64_t id, enum handle_kind kind)
{
    uint64_t index = (id - FIRST_GPU_ID) / ID_STEP;
    if (kind == HANDLE_DEVICE && id % ID_STEP == 0 && index < DEVICE_LIMIT)
        return offered_device((unsigned)index);
    const struct record *record = id ? handle_map_get(&by_id, id) : NULL;
    return record && record->kind == kind ? record->handle : NULL;
}

static struct record *add_record(void *handle, enum handle_kind kind)
{
    struct record *record = malloc(sizeof *record);
    if (!record)
        return NULL;
    *record = (struct record){handle, ((uint64_t)getpid() << 32) + ++ids_made * ID_STEP, kind};
    if (handle_map_put(&by_id, record->id, record) &&
        handle_map_put(&by_handle, (uintptr_t)handle, record))
        return record;
    handle_map_take(&by_id, record->id);
    free(record);
    return NULL;
}

void *id_of(void *handle, enum handle_kind kind)
{
    unsigned index;
    if (!handle)
        return NULL;
    if (kind == HANDLE_DEVICE && offered_index(handle, &index))
        return (void *)(uintptr_t)(FIRST_GPU_ID + index * ID_STEP);
    const struct record *record = handle_map_get(&by_handle, (uintptr_t)handle);
    if (!record || record->kind != kind) {
        handle_forget(handle);
        record = add_record(handle, kind);
    }
    return record ? (void *)(uintptr_t)record->id : NULL;
}

void handle_forget(void *handle)
{
    struct record *record = handle ? handle_map_take(&by_handle, (uintptr_t)handle) : NULL;
    if (record)
        free(handle_map_take(&by_id, record->id));
}
