#include "support.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define EVENT_LIMIT 4096
#define THREAD_LIMIT 64

static pthread_mutex_t events_lock = PTHREAD_MUTEX_INITIALIZER;
static struct event events[EVENT_LIMIT];
static size_t event_count;
static _Thread_local bool is_mapping; // a driver need not admit to memory that nobody can access

void expect_zero(int result, const char *call, const char *file, int line)
{
    if (!result)
        return;
    char text[1024];
    snprintf(text, sizeof text, "success, but %s gave %d (%s)", call, result, culvert_mem_error());
    test_fail(file, line, text);
}

void skip(const char *reason)
{
    dprintf(STDOUT_FILENO, "%s\n", reason);
    _exit(SKIPPED);
}

CUcontext use_primary_context(void)
{
    CUcontext context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    return context;
}

CUdeviceptr allocate(size_t size)
{
    CUdeviceptr start;
    OK(cuMemAlloc(&start, size));
    return start;
}

CUdeviceptr reserve(size_t size)
{
    CUdeviceptr start;
    OK(cuMemAddressReserve(&start, size, 0, 0, 0));
    return start;
}

void map_new_memory(CUdeviceptr start, size_t size)
{
    CUmemAllocationProp wanted = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
    CUmemAccessDesc access = {wanted.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle memory;
    OK(cuMemCreate(&memory, size, &wanted, 0));
    is_mapping = true;
    OK(cuMemMap(start, size, 0, memory, 0));
    is_mapping = false;
    OK(cuMemSetAccess(start, size, &access, 1));
    OK(cuMemRelease(memory));
}

static enum culvert_mem_type drivers_type(uint64_t address, int *device)
{
    unsigned type = 0, managed = 0;
    CUpointer_attribute which[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *outputs[] = {&type, &managed, device};
    if (cuPointerGetAttributes(COUNT_OF(which), which, outputs, address) || !type) {
        *device = -1;
        return CULVERT_MEM_HOST;
    }
    return managed                      ? CULVERT_MEM_MANAGED
           : type == CU_MEMORYTYPE_HOST ? CULVERT_MEM_PINNED
                                        : CULVERT_MEM_DEVICE;
}

enum culvert_mem_type checked_type(uint64_t address)
{
    int device;
    enum culvert_mem_type type = drivers_type(address, &device);
    for (int round = 0; round < 2; round++) { // the second answer comes from the cache
        struct culvert_mem_info info;
        OK(culvert_mem_query((void *)address, &info));
        bool agrees = info.type == type && info.device == device &&
                      (type == CULVERT_MEM_HOST || address - (uintptr_t)info.base < info.size);
        if (!agrees)
            fprintf(stderr, "%p: type %d on %d at %p+%zu, but the driver has type %d on %d\n",
                    (void *)address, info.type, info.device, info.base, info.size, type, device);
        EXPECT(agrees);
    }
    return type;
}

static void record(void *user, enum culvert_mem_event kind, void *start, size_t size)
{
    int device;
    struct event event = {
        kind, {(uintptr_t)start, size}, is_mapping || drivers_type((uintptr_t)start, &device)};
    pthread_mutex_lock(&events_lock);
    EXPECT(user == events && event_count < EVENT_LIMIT);
    events[event_count++] = event;
    pthread_mutex_unlock(&events_lock);
}

void record_events(void)
{
    static const char *const names[] = {"none", "bistro", "reloc", "culvert"};
    const char *expected = getenv("CULVERT_TEST_HOOKS");
    OK(culvert_mem_subscribe(record, events));
    EXPECT(!expected || strcmp(expected, names[culvert_mem_hooks_in_use()]) == 0);
}

struct event take_event(uint64_t start)
{
    struct event found = {0};
    pthread_mutex_lock(&events_lock);
    for (size_t i = 0; i < event_count && !found.span.size; i++) {
        if (events[i].span.start == start) {
            found = events[i];
            memmove(events + i, events + i + 1, (--event_count - i) * sizeof *events);
        }
    }
    pthread_mutex_unlock(&events_lock);
    return found;
}

bool only_event_is(enum culvert_mem_event kind, uint64_t start, size_t size)
{
    struct event event = take_event(start), another = take_event(start);
    if (event.kind == kind && event.span.size == size && event.driver_had_it && !another.span.size)
        return true;
    fprintf(stderr, "event %d of %zu bytes (wanted %zu), driver had it: %d; then %d of %zu bytes\n",
            event.kind, event.span.size, size, event.driver_had_it, another.kind,
            another.span.size);
    return false;
}

struct runner {
    pthread_t thread;
    pthread_barrier_t *start;
    void (*run)(unsigned number);
    unsigned number;
};

static void *start_runner(void *argument)
{
    const struct runner *runner = argument;
    pthread_barrier_wait(runner->start);
    runner->run(runner->number);
    return NULL;
}

void run_on_threads(unsigned count, void (*run)(unsigned number))
{
    struct runner runners[THREAD_LIMIT];
    pthread_barrier_t start;
    EXPECT(count <= THREAD_LIMIT && pthread_barrier_init(&start, NULL, count) == 0);
    for (unsigned i = 0; i < count; i++) {
        runners[i] = (struct runner){.start = &start, .run = run, .number = i};
        OK(pthread_create(&runners[i].thread, NULL, start_runner, &runners[i]));
    }
    for (unsigned i = 0; i < count; i++)
        OK(pthread_join(runners[i].thread, NULL));
    pthread_barrier_destroy(&start);
}
