// Pinned and registered memory. Both have the same address on the devices.
#include <sys/mman.h>

#include "allocation.h"
#include "capture.h"

#define ALLOCATE_FLAGS                                                                             \
    (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED)
#define REGISTER_FLAGS                                                                             \
    (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_READ_ONLY)

CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    struct allocation *allocation;
    REQUIRE(memory && !(flags & ~ALLOCATE_FLAGS), INVALID_VALUE);
    TRY(capture_forbid_unsafe_call());
    if (!size)
        return ANSWER(memory, NULL);
    TRY(allocation_create(&allocation, MEMORY_PINNED, size, call.context, call.context));
    allocation->flags = flags;
    return ANSWER(memory, (void *)allocation->span.start);
}

CUresult cuMemAllocHost_v2(void **memory, size_t size)
{
    return cuMemHostAlloc(memory, size, 0);
}

CUresult cuMemFreeHost(void *memory)
{
    ENTER(NEED_GOOD_CONTEXT);
    if (!memory)
        return CUDA_SUCCESS;
    struct allocation *found = allocation_at((uintptr_t)memory);
    REQUIRE(found && found->kind == MEMORY_PINNED && found->span.start == (uintptr_t)memory,
            INVALID_VALUE);
    return allocation_free(found);
}

CUresult cuMemHostRegister_v2(void *memory, size_t size, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    allocation_await_frees();
    struct span span = {(uintptr_t)memory, size};
    struct span pages = pages_of(span.start, size);
    REQUIRE(memory && span.start + size > span.start && !(flags & ~REGISTER_FLAGS), INVALID_VALUE);
    REQUIRE(msync((void *)pages.start, pages.size, MS_ASYNC) == 0, INVALID_VALUE); // all mapped
    TRY(capture_forbid_unsafe_call());
    const struct allocation *known = allocation_at(span.start);
    REQUIRE(!known || known->kind == MEMORY_REGISTERED, INVALID_VALUE);
    struct allocation *listed =
        allocation_list(MEMORY_REGISTERED, span, call.context, call.context);
    REQUIRE(listed, HOST_MEMORY_ALREADY_REGISTERED);
    listed->flags = flags;
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *memory)
{
    ENTER(NEED_GOOD_CONTEXT);
    struct allocation *found = allocation_at((uintptr_t)memory);
    REQUIRE(found, HOST_MEMORY_NOT_REGISTERED);
    REQUIRE(found->kind == MEMORY_REGISTERED && found->span.start == (uintptr_t)memory,
            INVALID_VALUE);
    return allocation_free(found);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *memory, unsigned flags)
{
    ENTER(NEED_GOOD_CONTEXT);
    const struct allocation *found = allocation_at((uintptr_t)memory);
    REQUIRE(found && allocation_is_on_host(found) && flags == 0, INVALID_VALUE);
    return ANSWER(address, (uintptr_t)memory);
}

CUresult cuMemHostGetFlags(unsigned *flags, void *memory)
{
    ENTER(NEED_GOOD_CONTEXT);
    const struct allocation *found = allocation_at((uintptr_t)memory);
    REQUIRE(found && allocation_is_on_host(found), INVALID_VALUE);
    return ANSWER(flags, found->flags | CU_MEMHOSTALLOC_DEVICEMAP);
}
