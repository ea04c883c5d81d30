// Reserved addresses, and physical memory to map there. Each piece of the latter is a file.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "allocation.h"
#include "base/range_index.h"
#include "context.h"
#include "device.h"
#include "ledger.h"
#include "os/maps.h"

#define GRANULE (2 * MIB)
// Where the real driver puts large reservations.
#define FIRST_RESERVATION 0x10004000000ULL

struct physical_memory {
    struct object object;
    int file;
    size_t size;
    CUdevice device;
    bool imported; // its exporter pays for it
    bool shareable;
    unsigned references; // the handle's, and one for each mapping
};

struct reservation {
    struct object object;
    struct span span;
};

static struct object_kind physical_kind = {.size = sizeof(struct physical_memory)};
static struct object_kind reservation_kind = {.size = sizeof(struct reservation)};
static struct range_index reservations;

static bool is_whole_granules(uint64_t start, uint64_t size)
{
    return size && (start | size) % GRANULE == 0 && start + size > start;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *wanted,
                                       CUmemAllocationGranularity_flags which)
{
    ENTER(NEED_INIT);
    return ANSWER(granularity, GRANULE);
}

static uint64_t next_reservation = FIRST_RESERVATION;

// Zero on failure.
static uint64_t hold_anywhere(uint64_t size, uint64_t alignment)
{
    char *held = mmap((void *)next_reservation, size + alignment, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (held == MAP_FAILED)
        return 0;
    size_t before = round_up((uintptr_t)held, alignment) - (uintptr_t)held;
    next_reservation = round_up(next_reservation, alignment) + size;
    if (before)
        munmap(held, before);
    munmap(held + before + size, alignment - before);
    return (uintptr_t)held + before;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    ENTER(NEED_INIT);
    REQUIRE(start && is_whole_granules(hint, size) && flags == 0, INVALID_VALUE);
    REQUIRE((alignment & (alignment - 1)) == 0, INVALID_VALUE);
    struct span span = {hint, size};
    if (!hint || !hold_addresses(span))
        span.start = hold_anywhere(size, max_u64(alignment, GRANULE));
    REQUIRE(span.start, OUT_OF_MEMORY);
    struct reservation *reservation = object_new(&reservation_kind, NULL);
    reservation->span = span;
    range_index_add(&reservations, &reservation->span);
    return ANSWER(start, span.start);
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size)
{
    ENTER(NEED_INIT);
    struct span *span = range_index_find(&reservations, start);
    REQUIRE(span && span->start == start && span->size == size, INVALID_VALUE);
    REQUIRE(!allocation_first(*span), INVALID_VALUE);
    range_index_remove(&reservations, span);
    object_drop((char *)span - offsetof(struct reservation, span));
    munmap((void *)start, size);
    if (start + size == next_reservation) // the driver reuses addresses, and caches must expect it
        next_reservation = start;
    return CUDA_SUCCESS;
}

static struct physical_memory *physical_new(int file, size_t size, CUdevice device)
{
    struct physical_memory *memory = object_new(&physical_kind, NULL);
    memory->file = file;
    memory->size = size;
    memory->device = device;
    memory->references = 1;
    return memory;
}

static void physical_release(struct physical_memory *memory)
{
    if (--memory->references)
        return;
    close(memory->file);
    if (!memory->imported)
        ledger_refund(device_physical(memory->device), memory->size);
    object_drop(memory);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *wanted, unsigned long long flags)
{
    ENTER(NEED_INIT);
    REQUIRE(handle && wanted && is_whole_granules(0, size) && flags == 0, INVALID_VALUE);
    REQUIRE(wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE, NOT_SUPPORTED);
    CUdevice device = wanted->location.id;
    TRY(device_check(device));
    REQUIRE(ledger_charge(device_physical(device), size), OUT_OF_MEMORY);
    int file = memfd_create("culvert-sim-physical", MFD_CLOEXEC);
    struct physical_memory *memory = physical_new(file, size, device);
    memory->shareable = wanted->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    if (ftruncate(file, (off_t)size) == 0)
        return ANSWER(handle, (uintptr_t)memory);
    physical_release(memory);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    ENTER(NEED_INIT);
    REQUIRE(object_is((void *)handle, &physical_kind), INVALID_VALUE);
    physical_release((struct physical_memory *)handle);
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *file, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    ENTER(NEED_INIT);
    const struct physical_memory *memory = (void *)handle;
    REQUIRE(file && object_is(memory, &physical_kind) && memory->shareable, INVALID_VALUE);
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED);
    *(int *)file = fcntl(memory->file, F_DUPFD_CLOEXEC, 0);
    return *(int *)file < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

// The file does not say which device it is from, so it counts as the first.
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *shared,
                                        CUmemAllocationHandleType type)
{
    ENTER(NEED_INIT);
    struct stat facts;
    REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED);
    REQUIRE(handle && fstat((int)(intptr_t)shared, &facts) == 0, INVALID_VALUE);
    REQUIRE(is_whole_granules(0, (uint64_t)facts.st_size), INVALID_VALUE);
    int file = fcntl((int)(intptr_t)shared, F_DUPFD_CLOEXEC, 0);
    REQUIRE(file >= 0, OPERATING_SYSTEM);
    struct physical_memory *memory = physical_new(file, (size_t)facts.st_size, 0);
    memory->imported = true;
    return ANSWER(handle, (uintptr_t)memory);
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    ENTER(NEED_INIT);
    struct physical_memory *memory = (void *)handle;
    const struct span *reserved = range_index_find(&reservations, start);
    struct span span = {start, size};
    REQUIRE(object_is(memory, &physical_kind) && flags == 0, INVALID_VALUE);
    REQUIRE(offset == 0 && size == memory->size, NOT_SUPPORTED);
    REQUIRE(is_whole_granules(start, size) && reserved, INVALID_VALUE);
    REQUIRE(start + size <= reserved->start + reserved->size, INVALID_VALUE);
    REQUIRE(!allocation_first(span), INVALID_VALUE);
    REQUIRE(mmap((void *)start, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory->file,
                 0) != MAP_FAILED,
            OUT_OF_MEMORY);
    allocation_list(MEMORY_MAPPED, span, context_primary(memory->device), NULL)->mapped = memory;
    memory->references++;
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    ENTER(NEED_INIT);
    const struct allocation *found = allocation_at((uintptr_t)address);
    REQUIRE(handle && found && found->mapped, INVALID_VALUE);
    found->mapped->references++;
    return ANSWER(handle, (uintptr_t)found->mapped);
}

// Whether the range is exactly a run of mappings.
static bool is_mapped(uint64_t start, uint64_t size)
{
    uint64_t end = start + size;
    const struct allocation *at;
    while (start < end && (at = allocation_at(start)) && at->mapped && at->span.start == start)
        start += at->span.size;
    return size && start == end;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size)
{
    ENTER(NEED_INIT);
    REQUIRE(is_mapped(start, size), INVALID_VALUE);
    for (struct allocation *at; (at = allocation_first((struct span){start, size}));) {
        physical_release(at->mapped);
        object_drop(at);
    }
    return_to_hold((struct span){start, size});
    return CUDA_SUCCESS;
}

// Read-only access counts as full access.
CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *grants, size_t count)
{
    ENTER(NEED_INIT);
    REQUIRE(grants && count && is_mapped(start, size), INVALID_VALUE);
    for (size_t i = 0; i < count; i++) {
        TRY(device_check(grants[i].location.id));
        unsigned bit = 1U << grants[i].location.id;
        for (uint64_t address = start; address < start + size;) {
            struct allocation *at = allocation_at(address);
            at->accessors = grants[i].flags ? at->accessors | bit : at->accessors & ~bit;
            address += at->span.size;
        }
    }
    return CUDA_SUCCESS;
}
