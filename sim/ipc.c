// Memory and events shared between processes. The importer maps the exporter's arena from /proc.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "allocation.h"
#include "context.h"
#include "event.h"

#define MEMORY_MAGIC 0x6d656d6f72790a00ULL
#define EVENT_MAGIC 0x6576656e74730a00ULL

struct exported {
    uint64_t magic;
    int process;
    int file;
    uint64_t offset;
    uint64_t size;
};

static void write_handle(char *handle, uint64_t magic, uint64_t offset, uint64_t size)
{
    struct exported shared = {magic, getpid(), arena_file(), offset, size};
    memset(handle, 0, CU_IPC_HANDLE_SIZE);
    memcpy(handle, &shared, sizeof shared);
}

static CUresult read_handle(struct exported *shared, const char *handle, uint64_t magic)
{
    memcpy(shared, handle, sizeof *shared);
    REQUIRE(shared->magic == magic, INVALID_VALUE);
    REQUIRE(shared->process != getpid(), INVALID_CONTEXT);
    return CUDA_SUCCESS;
}

static CUresult map_export(void **memory, const struct exported *shared)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", shared->process, shared->file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    REQUIRE(file >= 0, INVALID_HANDLE);
    *memory =
        mmap(NULL, shared->size, PROT_READ | PROT_WRITE, MAP_SHARED, file, (off_t)shared->offset);
    close(file);
    return *memory == MAP_FAILED ? CUDA_ERROR_MAP_FAILED : CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    ENTER(NEED_GOOD_CONTEXT);
    const struct allocation *found = allocation_at(address);
    REQUIRE(handle && found && found->kind == MEMORY_DEVICE, INVALID_VALUE);
    write_handle(handle->reserved, MEMORY_MAGIC, found->arena_offset, found->span.size);
    return CUDA_SUCCESS;
}

static struct allocation *already_open(CUcontext context, const struct exported *shared)
{
    struct allocation *known = NULL;
    while ((known = object_next_child(context, &allocation_kind, known)))
        if (known->exporter == shared->process && known->arena_offset == shared->offset)
            break;
    return known;
}

// Only one context of each device may open an export.
static bool is_open_on_device(CUdevice device, const struct exported *shared)
{
    uint64_t from = 0;
    for (const struct allocation *at; (at = allocation_first((struct span){from, ~from}));) {
        if (at->exporter == shared->process && at->arena_offset == shared->offset &&
            at->context->device == device)
            return true;
        from = at->span.start + at->span.size;
    }
    return false;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    struct exported shared;
    REQUIRE(address && flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
    TRY(read_handle(&shared, handle.reserved, MEMORY_MAGIC));
    struct allocation *imported = already_open(call.context, &shared);
    if (!imported) {
        void *memory;
        REQUIRE(!is_open_on_device(call.context->device, &shared), INVALID_HANDLE);
        TRY(map_export(&memory, &shared));
        struct span span = {(uintptr_t)memory, shared.size};
        imported = allocation_list(MEMORY_IMPORTED, span, call.context, call.context);
        REQUIRE(imported, MAP_FAILED);
        imported->exporter = shared.process;
        imported->arena_offset = shared.offset;
    }
    imported->opens++;
    return ANSWER(address, imported->span.start);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
    ENTER(NEED_GOOD_CONTEXT);
    struct allocation *found = allocation_at(address);
    REQUIRE(found && found->opens && found->span.start == address, INVALID_VALUE);
    return --found->opens ? CUDA_SUCCESS : allocation_free(found);
}

CUresult cuIpcGetEventHandle(CUipcEventHandle *handle, CUevent event)
{
    ENTER(NEED_GOOD_CONTEXT);
    REQUIRE(handle, INVALID_VALUE);
    REQUIRE(object_is(event, &event_kind) && event->flags & CU_EVENT_INTERPROCESS, INVALID_HANDLE);
    write_handle(handle->reserved, EVENT_MAGIC, event->shared_offset, PAGE_BYTES);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenEventHandle(CUevent *event, CUipcEventHandle handle)
{
    ENTER(NEED_GOOD_CONTEXT);
    struct exported shared;
    void *counts;
    REQUIRE(event, INVALID_VALUE);
    TRY(read_handle(&shared, handle.reserved, EVENT_MAGIC));
    TRY(map_export(&counts, &shared));
    *event = event_new(call.context, CU_EVENT_DISABLE_TIMING);
    (*event)->shared = counts;
    return CUDA_SUCCESS;
}
