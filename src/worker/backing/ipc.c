// The driver makes no IPC handle for mapped memory. So an allocation's handle is a ticket, for
// which its worker gives out a descriptor for each piece.
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "os/socket.h"
#include "worker/backing/allocations.h"
#include "worker/backing/backing.h"
#include "worker/backing/peers.h"
#include "worker/backing/waits.h"

#define DESCRIPTOR_HANDLE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_Static_assert(sizeof(struct ticket) <= CU_IPC_HANDLE_SIZE, "it stands in for the driver's");

struct offer {
    uint64_t size;
    uint64_t piece_bytes;
};

static void serve_importer(int socket, struct ticket handle)
{
    blocks_lock();
    const struct allocation *found = allocation_at(handle.start);
    struct block *block = found && found->view.block->sharing == BLOCK_EXPORTED &&
                                  secrets_match(found->secret, handle.secret)
                              ? found->view.block
                              : NULL;
    struct offer offer = {block ? found->size : 0, block ? block->pieces->span.size : 0};
    if (block)
        block->references++;
    blocks_unlock();
    if (!block)
        return;
    bool goes_on = socket_send(socket, &offer, sizeof offer, -1);
    for (size_t i = 0; goes_on && i < block->piece_count; i++) {
        int file = -1;
        goes_on = !native_driver->cuMemExportToShareableHandle(&file, block->pieces[i].memory,
                                                               DESCRIPTOR_HANDLE, 0) &&
                  socket_send(socket, "", 1, file);
        if (file >= 0)
            close(file);
    }
    blocks_lock();
    block_release(block);
    blocks_unlock();
}

static CUresult export(struct allocation *allocation, CUipcMemHandle *output)
{
    if (allocation->pool || allocation->opens)
        return CUDA_ERROR_INVALID_VALUE;
    const struct block *block = allocation->view.block;
    if (check_sharing(block_device(block), block->sharing ? 0 : block->size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    uint64_t own_name = peers_listen(serve_importer);
    if (!own_name || (allocation->view.block->sharing == BLOCK_PRIVATE &&
                      !choose_at_random(allocation->secret, sizeof allocation->secret)))
        return CUDA_ERROR_OPERATING_SYSTEM;
    block_export(allocation->view.block);
    struct ticket handle = {ALLOCATION_TICKET,
                            own_name,
                            allocation->view.span.start,
                            {allocation->secret[0], allocation->secret[1]}};
    memcpy(memset(output, 0, sizeof *output), &handle, sizeof handle);
    return CUDA_SUCCESS;
}

CUresult backed_cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address)
{
    blocks_lock();
    struct allocation *allocation = handle ? allocation_at(address) : NULL;
    CUresult result = allocation ? export(allocation, handle) : CUDA_SUCCESS;
    blocks_unlock();
    return allocation ? result : native_driver->cuIpcGetMemHandle(handle, address);
}

static CUresult receive_pieces(int socket, struct block *block)
{
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; !result && i < block->piece_count; i++) {
        int file;
        CUmemGenericAllocationHandle memory;
        if (!socket_receive(socket, &(char){0}, 1, &file) || file < 0)
            return CUDA_ERROR_MAP_FAILED;
        result = native_driver->cuMemImportFromShareableHandle(&memory, (void *)(intptr_t)file,
                                                               DESCRIPTOR_HANDLE);
        close(file);
        block->pieces[i].memory = result ? 0 : memory;
    }
    return result;
}

static CUresult import(CUdeviceptr *start, const struct ticket *handle, int socket,
                       CUcontext context, CUdevice device)
{
    struct offer offer;
    if (!socket_receive(socket, &offer, sizeof offer, NULL) || !offer.size || offer.size > TIB ||
        !offer.piece_bytes || offer.piece_bytes % FRAME_BYTES || offer.piece_bytes > TIB)
        return CUDA_ERROR_INVALID_HANDLE;
    blocks_lock();
    struct block *block =
        block_new(&backing_gpu(device)->properties, round_up(offer.size, FRAME_BYTES),
                  offer.piece_bytes, BLOCK_IMPORTED);
    blocks_unlock(); // the exporter may be importing from this worker
    if (!block)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = receive_pieces(socket, block);
    struct allocation *allocation;
    blocks_lock();
    if (result)
        block_release(block);
    else if (!(result = allocation_adopt(&allocation, block, device, offer.size))) {
        memcpy(allocation->secret, handle->secret, sizeof handle->secret);
        allocation->context = context;
        allocation->opens = 1;
        *start = allocation->view.span.start;
    }
    blocks_unlock();
    return result;
}

// Only one context of each device may have it open.
static CUresult open_again(CUdeviceptr *start, const struct ticket *handle, CUcontext context,
                           CUdevice device)
{
    CUresult result = CUDA_ERROR_NOT_FOUND;
    blocks_lock();
    for (const struct block *block = blocks; block; block = block->next) {
        struct allocation *open = (struct allocation *)block->views;
        if (block->sharing != BLOCK_IMPORTED || !open || block_device(block) != device ||
            !secrets_match(open->secret, handle->secret))
            continue;
        result = open->context == context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
        open->opens += !result;
        *start = open->view.span.start;
    }
    blocks_unlock();
    return result;
}

static CUresult open_handle(CUdeviceptr *start, CUipcMemHandle bytes, unsigned flags,
                            __typeof__(cuIpcOpenMemHandle) *open_natively)
{
    static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
    struct ticket handle;
    CUdevice device;
    memcpy(&handle, &bytes, sizeof handle);
    if (handle.magic != ALLOCATION_TICKET)
        return open_natively(start, bytes, flags);
    CUcontext context = (CUcontext)objects_current_context().value;
    if (!context || native_driver->cuCtxGetDevice(&device) || peers_is_own(&handle))
        return CUDA_ERROR_INVALID_CONTEXT;
    if (!start || flags > CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || !backing_gpu(device))
        return CUDA_ERROR_INVALID_VALUE;
    struct quiet quiet = quiet_begin();
    pthread_mutex_lock(&opening);
    CUresult result = open_again(start, &handle, context, device);
    if (result == CUDA_ERROR_NOT_FOUND) {
        int socket = peers_present(&handle);
        result = socket < 0 ? CUDA_ERROR_INVALID_HANDLE
                            : import(start, &handle, socket, context, device);
        if (socket >= 0)
            close(socket);
    }
    pthread_mutex_unlock(&opening);
    quiet_end(quiet);
    return result;
}

CUresult backed_cuIpcOpenMemHandle(CUdeviceptr *start, CUipcMemHandle handle, unsigned flags)
{
    return open_handle(start, handle, flags, native_driver->cuIpcOpenMemHandle);
}

CUresult backed_cuIpcOpenMemHandle_v2(CUdeviceptr *start, CUipcMemHandle handle, unsigned flags)
{
    return open_handle(start, handle, flags, native_driver->cuIpcOpenMemHandle_v2);
}

CUresult backed_cuIpcCloseMemHandle(CUdeviceptr start)
{
    blocks_lock();
    struct allocation *open = allocation_at(start);
    bool is_ours = open;
    bool is_valid = open && open->opens && open->view.span.start == start;
    bool is_last = is_valid && open->opens == 1;
    CUcontext context = is_valid ? open->context : NULL;
    CUdevice device = is_valid ? block_device(open->view.block) : 0;
    blocks_unlock();
    if (!is_valid)
        return is_ours ? CUDA_ERROR_INVALID_VALUE : native_driver->cuIpcCloseMemHandle(start);
    CUresult result = is_last ? await_users(context, device) : CUDA_SUCCESS;
    if (result)
        return result;
    blocks_lock();
    if ((open = allocation_at(start)) && open->opens && !--open->opens)
        allocation_destroy(open);
    blocks_unlock();
    return CUDA_SUCCESS;
}
