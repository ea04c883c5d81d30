// What a communication library does with each buffer that it is given, using libculvert-mem.
//
//     cc mem.c $(pkg-config --cflags --libs culvert-mem) -I$CUDA_HOME/include -lcuda
#include <cuda.h>
#include <culvert/mem.h>
#include <stdio.h>
#include <stdlib.h>

#define BUFFER_BYTES (1 << 20)
#define CHECK(call) check((int)(call), #call)

static void check(int result, const char *call)
{
    if (result) {
        fprintf(stderr, "%s failed with %d. %s\n", call, result, culvert_mem_error());
        exit(1);
    }
}

// A real one would call ibv_reg_mr, and keep the result in region->registration.
static int register_region(void *card, struct culvert_mem_region *region)
{
    printf("  %s registers %zu bytes\n", (const char *)card, region->size);
    return 0;
}

static void deregister_region(void *card, const struct culvert_mem_region *region)
{
    printf("  %s deregisters %zu bytes\n", (const char *)card, region->size);
}

static void send_buffer(struct culvert_mem_rcache *cache, const void *buffer, size_t size)
{
    static const char *const type_names[] = {"host", "pinned", "device", "managed"};
    struct culvert_mem_info info;
    CHECK(culvert_mem_query(buffer, &info));
    printf("send %zu bytes of %s memory\n", size, type_names[info.type]);
    if (info.type == CULVERT_MEM_HOST)
        return; // it would be copied instead
    const struct culvert_mem_region *region;
    CHECK(culvert_mem_rcache_get(cache, buffer, size, &region));
    culvert_mem_rcache_put(region); // once the transfer is complete
}

int main(void)
{
    struct culvert_mem_rcache *cache;
    struct culvert_mem_rcache_config config = {
        .register_region = register_region,
        .deregister_region = deregister_region,
        .user = "the card",
        .alignment = 64 << 10,
        .max_bytes = 1 << 30,
    };
    CHECK(culvert_mem_init());
    CHECK(culvert_mem_rcache_create(&config, &cache));

    CUcontext context;
    CUdeviceptr buffer;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuMemAlloc(&buffer, BUFFER_BYTES));

    send_buffer(cache, "hello", 5);
    send_buffer(cache, (void *)(uintptr_t)buffer, BUFFER_BYTES);
    send_buffer(cache, (void *)(uintptr_t)(buffer + 100), 200);
    printf("free the buffer\n");
    CHECK(cuMemFree(buffer));
    CHECK(culvert_mem_rcache_destroy(cache));
    return 0;
}
