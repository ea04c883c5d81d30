#include "exporter.h"

#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support.h"

struct order {
    uint64_t size; // zero to free
    uint64_t value;
};

static int channel;

static void serve(void)
{
    use_primary_context();
    for (struct order order; read(channel, &order, sizeof order) == sizeof order;) {
        struct culvert_mem_ipc_handle handle = {0};
        if (order.size) {
            CUdeviceptr start = allocate(order.size);
            OK(cuMemsetD32(start, (unsigned)order.value, order.size / 4) || cuCtxSynchronize());
            OK(culvert_mem_ipc_export((void *)(uintptr_t)(start + order.size / 2), &handle));
        } else {
            OK(cuMemFree(order.value));
        }
        EXPECT(write(channel, &handle, sizeof handle) == sizeof handle);
    }
}

static void stop(void)
{
    close(channel);
    wait(NULL);
}

void exporter_start(void)
{
    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    pid_t child = fork();
    EXPECT(child >= 0);
    channel = ends[child == 0];
    close(ends[child != 0]);
    if (child == 0) {
        serve();
        exit(0); // so that the driver removes its files in /dev/shm
    }
    OK(atexit(stop));
}

static struct culvert_mem_ipc_handle ask(struct order order)
{
    struct culvert_mem_ipc_handle handle;
    EXPECT(write(channel, &order, sizeof order) == sizeof order);
    EXPECT(read(channel, &handle, sizeof handle) == sizeof handle);
    return handle;
}

struct culvert_mem_ipc_handle exporter_allocate(size_t size, uint32_t fill)
{
    return ask((struct order){size, fill});
}

void exporter_free(const struct culvert_mem_ipc_handle *handle)
{
    ask((struct order){0, handle->base});
}
