// Memory and events shared between processes. Each export is a file from shm_open, as the
// real driver's events are.
#include "ipc.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "allocation.h"
#include "context.h"
#include "event.h"
#include "queue.h"

#define MEMORY_MAGIC 0x6d656d6f72790a00ULL
#define EVENT_MAGIC 0x6576656e74730a00ULL

struct exported {
    uint64_t magic;
    int process;
    int unused;
    uint64_t offset;
    uint64_t size;
};

#define NAME_BYTES 64

// The offsets of the files that this process has made. Guarded by sim_lock.
static uint64_t *published;
static size_t published_count;
static pid_t publisher;

static void name_file(char name[NAME_BYTES], int process, uint64_t offset)
{
    snprintf(name, NAME_BYTES, "/cuda.shm.%x.%x.%lx", getuid(), process, offset / PAGE_BYTES);
}

static uint64_t *find_published(uint64_t offset)
{
    for (size_t i = 0; i < published_count; i++)
        if (published[i] == offset)
            return &published[i];
    return NULL;
}

bool ipc_publish(void *memory, size_t size, uint64_t offset)
{
    if (find_published(offset))
        return true;
    uint64_t *more = reallocarray(published, published_count + 1, sizeof *published);
    if (!more)
        return false;
    published = more;
    publisher = getpid();
    char name[NAME_BYTES];
    name_file(name, publisher, offset);
    int file = shm_open(name, O_RDWR | O_CREAT | O_TRUNC, S_IRUSR | S_IWUSR);
    if (file < 0)
        return false;
    // Only what was ever touched is copied.
    bool moved = ftruncate(file, (off_t)round_up(size, PAGE_BYTES)) == 0;
    for (off_t at = (off_t)offset, end = at + (off_t)size;
         moved && (at = lseek(arena_file(), at, SEEK_DATA)) >= 0 && at < end; at += PAGE_BYTES)
        moved = pwrite(file, (char *)memory + (at - offset), PAGE_BYTES, at - (off_t)offset) ==
                PAGE_BYTES;
    moved = moved && mmap(memory, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) !=
                         MAP_FAILED;
    close(file);
    if (moved)
        published[published_count++] = offset;
    else
        shm_unlink(name);
    return moved;
}

void ipc_withdraw(uint64_t offset)
{
    uint64_t *found = find_published(offset);
    if (!found)
        return;
    char name[NAME_BYTES];
    name_file(name, publisher, offset);
    shm_unlink(name);
    *found = published[--published_count];
}

__attribute__((destructor)) static void withdraw_all(void)
{
    while (published_count && publisher == getpid())
        ipc_withdraw(published[0]);
}

static void write_handle(char *handle, uint64_t magic, uint64_t offset, uint64_t size)
{
    struct exported shared = {magic, getpid(), 0, offset, size};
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
    char name[NAME_BYTES];
    name_file(name, shared->process, shared->offset);
    int file = shm_open(name, O_RDWR, 0);
    REQUIRE(file >= 0, INVALID_HANDLE);
    *memory = mmap(NULL, shared->size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return *memory == MAP_FAILED ? CUDA_ERROR_MAP_FAILED : CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    ENTER(NEED_GOOD_CONTEXT);
    const struct allocation *found = allocation_at(address);
    REQUIRE(handle && found && found->kind == MEMORY_DEVICE, INVALID_VALUE);
    if (!find_published(found->arena_offset)) {
        queue_await_context(found->context); // a kernel's writes would be lost in the move
        REQUIRE(found == allocation_at(address), INVALID_VALUE);
        REQUIRE(ipc_publish((void *)found->span.start, found->span.size, found->arena_offset),
                MAP_FAILED);
    }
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
