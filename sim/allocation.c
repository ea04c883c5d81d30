#include "allocation.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/range_index.h"
#include "capture.h"
#include "device.h"
#include "ipc.h"
#include "ledger.h"
#include "queue.h"

// Where the real driver puts its first pool, far from the addresses that mmap picks.
#define POOL_ADDRESS 0x302000000ULL
#define LARGEST_ALLOCATION (1024 * GIB)

static struct range_index by_address;

int arena_file(void)
{
    static int file = -1;
    if (file < 0)
        file = memfd_create("culvert-sim-memory", MFD_CLOEXEC);
    return file;
}

void *arena_map(void *hint, size_t size, uint64_t *offset)
{
    static uint64_t end; // offsets are never reused, so each one names an allocation for good
    uint64_t new_end = end + round_up(size, PAGE_BYTES);
    if (ftruncate(arena_file(), (off_t)new_end) != 0)
        return NULL;
    void *memory = mmap(hint, size, PROT_READ | PROT_WRITE, MAP_SHARED, arena_file(), (off_t)end);
    if (memory == MAP_FAILED)
        return NULL;
    *offset = end;
    end = new_end;
    return memory;
}

static bool uses_device_memory(enum memory_kind kind)
{
    return kind == MEMORY_DEVICE || kind == MEMORY_POOLED;
}

static void finish_allocation(void *object)
{
    struct allocation *allocation = object;
    uint64_t size = round_up(allocation->span.size, PAGE_BYTES);
    range_index_remove(&by_address, &allocation->span);
    if (allocation->kind == MEMORY_REGISTERED || allocation->kind == MEMORY_MAPPED)
        return;
    munmap((void *)allocation->span.start, size);
    if (allocation->kind == MEMORY_DEVICE)
        ipc_withdraw(allocation->arena_offset);
    if (allocation->kind != MEMORY_IMPORTED)
        fallocate(arena_file(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                  (off_t)allocation->arena_offset, (off_t)size);
    if (uses_device_memory(allocation->kind))
        ledger_refund(device_physical(allocation->context->device), size);
}

struct object_kind allocation_kind = {.size = sizeof(struct allocation),
                                      .finish = finish_allocation};

struct allocation *allocation_list(enum memory_kind kind, struct span span, CUcontext context,
                                   void *owner)
{
    if (allocation_first(span))
        return NULL;
    struct allocation *allocation = object_new(&allocation_kind, owner);
    allocation->span = span;
    allocation->kind = kind;
    allocation->context = context;
    allocation->sync_memops = kind == MEMORY_MANAGED;
    range_index_add(&by_address, &allocation->span);
    return allocation;
}

static void *free_pool_address(size_t size)
{
    uint64_t start = POOL_ADDRESS;
    const struct span *taken;
    while ((taken = range_index_first(&by_address, start, start + size)))
        start = round_up(taken->start + taken->size, PAGE_BYTES);
    return (void *)start;
}

CUresult allocation_create(struct allocation **created, enum memory_kind kind, size_t size,
                           CUcontext context, void *owner)
{
    REQUIRE(size, INVALID_VALUE);
    REQUIRE(size <= LARGEST_ALLOCATION, OUT_OF_MEMORY);
    int physical = device_physical(context->device);
    uint64_t charge = uses_device_memory(kind) ? round_up(size, PAGE_BYTES) : 0;
    REQUIRE(ledger_charge(physical, charge), OUT_OF_MEMORY);
    uint64_t offset = 0;
    void *memory = arena_map(kind == MEMORY_POOLED ? free_pool_address(size) : NULL, size, &offset);
    struct span span = {(uintptr_t)memory, size};
    *created = memory ? allocation_list(kind, span, context, owner) : NULL;
    if (!*created) {
        if (memory) // the program unmapped these pages while they were registered
            munmap(memory, size);
        ledger_refund(physical, charge);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    (*created)->arena_offset = offset;
    return CUDA_SUCCESS;
}

static struct allocation *owner_of(struct span *span)
{
    return span ? (struct allocation *)((char *)span - offsetof(struct allocation, span)) : NULL;
}

struct allocation *allocation_at(uint64_t address)
{
    return owner_of(range_index_find(&by_address, address));
}

struct allocation *allocation_first(struct span span)
{
    return owner_of(range_index_first(&by_address, span.start, span.start + span.size));
}

struct allocation *allocation_holding(uint64_t address, uint64_t size)
{
    struct allocation *found = allocation_at(address);
    for (const struct allocation *at = found; at;) {
        uint64_t end = at->span.start + at->span.size;
        if (at->kind == MEMORY_MAPPED ? !at->accessors : at != found)
            break;
        if (size <= end - address)
            return found;
        at = at->kind == MEMORY_MAPPED ? allocation_at(end) : NULL;
    }
    return NULL;
}

static unsigned waiting_frees;
static pthread_cond_t free_has_waited = PTHREAD_COND_INITIALIZER;

void allocation_await_frees(void)
{
    while (waiting_frees && getenv("CULVERT_SIM_EXCLUSIVE_FREES"))
        pthread_cond_wait(&free_has_waited, &sim_lock);
}

CUresult allocation_free(struct allocation *allocation)
{
    TRY(capture_forbid_unsafe_call());
    uint64_t id = allocation->object.id;
    CUcontext context = allocation->context;
    waiting_frees++;
    queue_await_context(context);
    waiting_frees--;
    pthread_cond_broadcast(&free_has_waited);
    TRY(context->fault);
    REQUIRE(allocation->object.id == id, INVALID_VALUE); // another thread was first
    object_drop(allocation);
    return CUDA_SUCCESS;
}

bool allocation_is_on_host(const struct allocation *allocation)
{
    return allocation->kind == MEMORY_PINNED || allocation->kind == MEMORY_REGISTERED;
}

bool kernel_can_reach(CUcontext context, uint64_t address, uint64_t size)
{
    for (uint64_t end = address + size; address < end;) {
        const struct allocation *found = allocation_at(address);
        if (!found)
            return false;
        if (found->kind == MEMORY_MAPPED && !(found->accessors & 1U << context->device))
            return false;
        CUdevice device = found->context->device;
        if (found->kind == MEMORY_DEVICE && device != context->device &&
            !(context->peers & 1U << device))
            return false;
        address = found->span.start + found->span.size;
    }
    return true;
}
