#include <unistd.h>

#include "protocol/shapes.h"
#include "worker/backing/peers.h"
#include "worker/core/driver.h"
#include "worker/core/files.h"
#include "worker/objects/registry.h"

#define DESCRIPTOR_HANDLE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

// Room for the largest attribute, which is a pair of tokens.
struct attribute_room {
    uint64_t words[2];
};

static CUresult ask(CUdeviceptr pointer, CUpointer_attribute attribute, bool in_a_list,
                    struct attribute_room *room)
{
    void *outputs[] = {room};
    if ((unsigned)attribute > CU_POINTER_ATTRIBUTE_LOCALITY_DOMAIN_ORDINAL)
        return CUDA_ERROR_INVALID_VALUE; // a newer driver's, which might not fit or be true
    return in_a_list ? driver->cuPointerGetAttributes(1, &attribute, outputs, pointer)
                     : driver->cuPointerGetAttribute(room, attribute, pointer);
}

// Asks over zeros and over ones: the bits on which the answers agree are those the driver wrote.
CUresult worker_cvPointerAttribute(CUdeviceptr pointer, CUpointer_attribute attribute,
                                   int in_a_list, struct pointer_answer *answer)
{
    struct attribute_room zeros = {{0}};
    struct attribute_room ones = {{UINT64_MAX}};
    if (!answer)
        return CUDA_ERROR_INVALID_VALUE;
    answer->result = ask(pointer, attribute, in_a_list, &zeros);
    driver_is_quiet = true;
    ask(pointer, attribute, in_a_list, &ones);
    driver_is_quiet = false;
    answer->value = zeros.words[0];
    answer->mask = ~(zeros.words[0] ^ ones.words[0]);
    return CUDA_SUCCESS;
}

CUresult worker_cvExportMemory(CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    int file = -1;
    CUresult result = driver->cuMemExportToShareableHandle(&file, handle, DESCRIPTOR_HANDLE, flags);
    return result ? result : file_give(file);
}

CUresult worker_cvExportPool(CUmemoryPool pool, unsigned long long flags)
{
    int file = -1;
    CUresult result =
        driver->cuMemPoolExportToShareableHandle(&file, pool, DESCRIPTOR_HANDLE, flags);
    return result ? result : file_give(file);
}

CUresult worker_cvImportMemory(CUmemGenericAllocationHandle *handle, file_id file)
{
    intptr_t descriptor = file_take(file);
    if (descriptor < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    CUresult result =
        driver->cuMemImportFromShareableHandle(handle, (void *)descriptor, DESCRIPTOR_HANDLE);
    close((int)descriptor);
    return result;
}

CUresult worker_cvImportPool(CUmemoryPool *pool, file_id file, unsigned long long flags)
{
    intptr_t descriptor = file_take(file);
    if (descriptor < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    CUresult result = driver->cuMemPoolImportFromShareableHandle(pool, (void *)descriptor,
                                                                 DESCRIPTOR_HANDLE, flags);
    close((int)descriptor);
    return result;
}

// Nobody can tell when the client closes its descriptor, so the ticket lasts as long as the object.
CUresult worker_cvExportTicket(CUmemGenericAllocationHandle memory, CUmemoryPool pool,
                               unsigned long long flags, struct ticket *ticket)
{
    int file = -1;
    if (!ticket)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result =
        pool ? driver->cuMemPoolExportToShareableHandle(&file, pool, DESCRIPTOR_HANDLE, flags)
             : driver->cuMemExportToShareableHandle(&file, memory, DESCRIPTOR_HANDLE, flags);
    struct offered_file *offered = result ? NULL : peers_offer_file(file);
    if (!offered)
        return result ? result : CUDA_ERROR_OPERATING_SYSTEM;
    struct object *object = object_lock(pool ? HANDLE(HANDLE_CUmemoryPool, pool)
                                             : HANDLE(HANDLE_CUmemGenericAllocationHandle, memory));
    bool is_first = object && !object->data;
    if (is_first) {
        object->data = offered;
        object->release_data = peers_withdraw_file;
    }
    if (object)
        *ticket = ((const struct offered_file *)object->data)->ticket;
    objects_unlock();
    if (!is_first)
        peers_withdraw_file(offered);
    return object ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult worker_cvImportTicket(CUmemGenericAllocationHandle *memory, CUmemoryPool *pool,
                               struct ticket ticket, unsigned long long flags)
{
    intptr_t descriptor = peers_fetch_file(&ticket);
    if (descriptor < 0)
        return CUDA_ERROR_INVALID_VALUE;
    CUresult result = pool ? driver->cuMemPoolImportFromShareableHandle(pool, (void *)descriptor,
                                                                        DESCRIPTOR_HANDLE, flags)
                           : driver->cuMemImportFromShareableHandle(memory, (void *)descriptor,
                                                                    DESCRIPTOR_HANDLE);
    close((int)descriptor);
    return result;
}

// A newer driver has more attributes, for whose values the request has no room.
CUresult worker_cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
    return pool_attribute_size(attribute) ? driver->cuMemPoolSetAttribute(pool, attribute, value)
                                          : CUDA_ERROR_INVALID_VALUE;
}

CUresult worker_cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
    return pool_attribute_size(attribute) ? driver->cuMemPoolGetAttribute(pool, attribute, value)
                                          : CUDA_ERROR_INVALID_VALUE;
}

// A stream of its own has no work that the free or the wait could be behind.
CUresult worker_cvFreeSpare(CUdeviceptr start, uint64_t is_pooled, CUstream user)
{
    if (user)
        return driver->cuMemFreeAsync(start, user);
    CUstream stream;
    if (!is_pooled || tracked_driver->cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING))
        return driver->cuMemFree_v2(start);
    CUresult result = driver->cuMemFreeAsync(start, stream) ?: driver->cuStreamSynchronize(stream);
    tracked_driver->cuStreamDestroy_v2(stream);
    return result;
}
