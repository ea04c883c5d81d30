// The driver makes no IPC handle for mapped memory. So an allocation's handle names its worker's
// socket and a secret, for which that gives out a descriptor for each piece.
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/log.h"
#include "os/socket.h"
#include "os/thread.h"
#include "worker/backing/allocations.h"
#include "worker/backing/backing.h"
#include "worker/backing/waits.h"

#define HANDLE_MAGIC 0x31747265766c7563ULL // "culvert1"
#define DESCRIPTOR_HANDLE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define REQUEST_TIMEOUT_S 2
#define ANSWER_TIMEOUT_S 30 // the exporter may be in the middle of a swap
#define INTRODUCTION_TIMEOUT_NS (10 * NS_PER_S)

struct ipc_handle {
    uint64_t magic;
    uint64_t exporter;
    uint64_t start;
    uint64_t secret[IPC_SECRET_WORDS];
};

_Static_assert(sizeof(struct ipc_handle) <= CU_IPC_HANDLE_SIZE, "it stands in for the driver's");

struct offer {
    uint64_t size;
    uint64_t piece_bytes;
};

static _Atomic uint64_t own_name; // zero until the first export

static bool choose_at_random(void *bytes, size_t size)
{
    return getrandom(bytes, size, 0) == (ssize_t)size;
}

static int listen_at(uint64_t *name)
{
    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_un place = ipc_socket_place(choose_at_random(name, sizeof *name) ? *name : 0);
    if (listener >= 0 &&
        (bind(listener, (void *)&place, sizeof place) || listen(listener, SOMAXCONN))) {
        close(listener);
        return -1;
    }
    return listener;
}

static void limit_waits(int socket, time_t seconds)
{
    struct timeval limit = {seconds, 0};
    fcntl(socket, F_SETFL, 0); // a manager's does not block
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

// Any user can reach an abstract socket. A manager is root or this worker's user.
static int accept_trusted(int listener)
{
    struct ucred peer;
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (socket < 0)
        return -1;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) ||
        (peer.uid && peer.uid != geteuid())) {
        close(socket);
        return -1;
    }
    limit_waits(socket, REQUEST_TIMEOUT_S);
    return socket;
}

static bool secrets_match(const uint64_t a[IPC_SECRET_WORDS], const uint64_t b[IPC_SECRET_WORDS])
{
    return !((a[0] ^ b[0]) | (a[1] ^ b[1]));
}

static void serve_importer(int socket)
{
    struct ipc_handle handle;
    if (!socket_receive(socket, &handle, sizeof handle, NULL))
        return;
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

static _Noreturn void *serve_importers(void *listener)
{
    quiet_begin();
    for (;;) {
        int socket = accept_trusted((int)(intptr_t)listener);
        if (socket < 0) {
            usleep(NS_PER_MS / NS_PER_US);
            continue;
        }
        serve_importer(socket);
        close(socket);
    }
}

static bool start_serving(void)
{
    uint64_t name;
    int listener = own_name ? -1 : listen_at(&name);
    if (listener >= 0 && thread_start("culvert-ipc", serve_importers, (void *)(intptr_t)listener))
        own_name = name;
    else if (listener >= 0)
        close(listener);
    return own_name;
}

static CUresult export(struct allocation *allocation, CUipcMemHandle *output)
{
    if (allocation->pool || allocation->opens)
        return CUDA_ERROR_INVALID_VALUE;
    const struct block *block = allocation->view.block;
    if (check_sharing(block_device(block), block->sharing ? 0 : block->size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (!start_serving() || (allocation->view.block->sharing == BLOCK_PRIVATE &&
                             !choose_at_random(allocation->secret, sizeof allocation->secret)))
        return CUDA_ERROR_OPERATING_SYSTEM;
    block_export(allocation->view.block);
    struct ipc_handle handle = {HANDLE_MAGIC,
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

static int be_introduced(uint64_t exporter)
{
    struct account_introduction *shared = &own_account->introduction;
    uint64_t name;
    uint64_t proof[IPC_SECRET_WORDS];
    int listener = choose_at_random(proof, sizeof proof) ? listen_at(&name) : -1;
    if (listener < 0)
        return -1;
    shared->exporter = exporter;
    shared->importer = name;
    shared->proof[0] = proof[0];
    shared->proof[1] = proof[1];
    shared->is_wanted = true;
    doorbell_ring();
    int connection = -1;
    bool is_answered = false;
    for (int64_t left, deadline = clock_ns() + INTRODUCTION_TIMEOUT_NS;
         !is_answered && (left = deadline - clock_ns()) > 0;) {
        uint64_t shown[IPC_SECRET_WORDS];
        bool has_caller =
            poll(&(struct pollfd){listener, POLLIN, 0}, 1, (int)(left / NS_PER_MS)) > 0;
        int manager = has_caller ? accept_trusted(listener) : -1;
        if (manager < 0)
            continue;
        is_answered = socket_receive(manager, shown, sizeof shown, &connection) &&
                      secrets_match(shown, proof);
        if (!is_answered && connection >= 0)
            close(connection);
        connection = is_answered ? connection : -1;
        close(manager);
    }
    close(listener);
    if (!is_answered) // this stream leads to the client's
        fputs("culvert: warn: an IPC handle cannot be opened while the server is down; start it "
              "again\n",
              stderr);
    return connection;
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

static CUresult import(CUdeviceptr *start, const struct ipc_handle *handle, int socket,
                       CUcontext context, CUdevice device)
{
    struct offer offer;
    limit_waits(socket, ANSWER_TIMEOUT_S);
    if (!socket_send(socket, handle, sizeof *handle, -1) ||
        !socket_receive(socket, &offer, sizeof offer, NULL) || !offer.size || offer.size > TIB ||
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
static CUresult open_again(CUdeviceptr *start, const struct ipc_handle *handle, CUcontext context,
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
    struct ipc_handle handle;
    CUdevice device;
    memcpy(&handle, &bytes, sizeof handle);
    if (handle.magic != HANDLE_MAGIC)
        return open_natively(start, bytes, flags);
    CUcontext context = (CUcontext)objects_current_context().value;
    if (!context || native_driver->cuCtxGetDevice(&device) || handle.exporter == own_name)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (!start || flags > CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || !backing_gpu(device))
        return CUDA_ERROR_INVALID_VALUE;
    struct quiet quiet = quiet_begin();
    pthread_mutex_lock(&opening);
    CUresult result = open_again(start, &handle, context, device);
    if (result == CUDA_ERROR_NOT_FOUND) {
        struct sockaddr_un place = ipc_socket_place(handle.exporter);
        int socket =
            own_account->terms.confined ? be_introduced(handle.exporter) : socket_connect(&place);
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
