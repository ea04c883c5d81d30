// round-trips SCENE [NUMBER]: asks what libraries ask as they start, and prints every answer.
#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "check.h"
#include "kernels_ptx.h"
#include "random.h"

#define SHOW(call) printf("%s: %d\n", #call, call)
#define SHARED CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
#define CARVEOUT CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
#define WALK_STEPS 600

static CUcontext context;
static CUdeviceptr word;
static unsigned number;

static void show_text(CUresult (*get)(char *, int, CUdevice), int room, CUdevice device)
{
    char text[300];
    memset(text, 'a' + room % 26, sizeof text);
    CUresult result = get(text, room, device);
    printf("text in %d: %d %lx\n", room, result, hash_bytes(0, text, sizeof text));
}

static void show_device_attribute(int attribute, CUdevice device)
{
    int value = -7;
    CUresult result = cuDeviceGetAttribute(&value, attribute, device);
    printf("attribute %d: %d %d\n", attribute, result, value);
}

static void devices(void)
{
    int count;
    OK(cuDeviceGetCount(&count));
    for (int i = 0; i < count; i++) {
        CUdevice device;
        CUuuid id;
        size_t bytes;
        OK(cuDeviceGet(&device, i));
        OK(cuDeviceGetUuid(&id, device));
        OK(cuDeviceTotalMem(&bytes, device));
        printf("device %d: %lx %zu\n", device, hash_bytes(0, &id, sizeof id), bytes);
        for (int room = 64; room <= 256; room *= 2) {
            show_text(cuDeviceGetName, room, device);
            show_text(cuDeviceGetPCIBusId, room, device);
        }
        for (int attribute = 1; attribute < CU_DEVICE_ATTRIBUTE_MAX; attribute++)
            show_device_attribute(attribute, device);
    }
}

static void odd_device_questions(void)
{
    for (CUdevice device = -1; device < 4; device++) {
        show_device_attribute(0, device);
        show_device_attribute(CU_DEVICE_ATTRIBUTE_MAX, device);
        for (int room = 0; room < 300; room += room < 40 ? 1 : 37) {
            show_text(cuDeviceGetName, room, device);
            show_text(cuDeviceGetPCIBusId, room, device);
        }
    }
}

struct code {
    CUmodule module;
    CUlibrary library;
    CUkernel kernel;
    CUfunction function;
};

static struct code load(bool as_library, const char *name)
{
    struct code code = {0};
    if (as_library) {
        OK(cuLibraryLoadData(&code.library, KERNELS_PTX, NULL, NULL, 0, NULL, NULL, 0));
        OK(cuLibraryGetKernel(&code.kernel, code.library, name));
    } else {
        OK(cuModuleLoadData(&code.module, KERNELS_PTX));
        OK(cuModuleGetFunction(&code.function, code.module, name));
    }
    return code;
}

static void unload(struct code code)
{
    OK(code.library ? cuLibraryUnload(code.library) : cuModuleUnload(code.module));
}

static CUfunction function_of(struct code code)
{
    if (code.kernel)
        OK(cuKernelGetFunction(&code.function, code.kernel));
    return code.function;
}

static void show_attributes(struct code code)
{
    for (int attribute = 0; attribute < CU_FUNC_ATTRIBUTE_MAX; attribute++) {
        int values[2] = {0};
        OK(cuFuncGetAttribute(&values[0], attribute, function_of(code)));
        if (code.kernel)
            OK(cuKernelGetAttribute(&values[1], attribute, code.kernel, 0));
        printf("%d/%d ", values[0], values[1]);
    }
    putchar('\n');
}

// Both kernels accept these arguments.
static void launch(struct code code, unsigned shared_bytes)
{
    void *arguments[] = {&word, &(int){1}, &(int){3}};
    CUfunction handle = code.kernel ? (CUfunction)code.kernel : code.function;
    SHOW(cuLaunchKernel(handle, 1, 1, 1, 1, 1, 1, shared_bytes, NULL, arguments, NULL));
}

static void show_clusters(struct code code, unsigned width, unsigned shared_bytes)
{
    CUlaunchAttribute cluster = {CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                 .value.clusterDim = {width, 1, 1}};
    CUlaunchConfig config = {width, 1, 1, 128, 1, 1, shared_bytes, NULL, &cluster, 1};
    int clusters = -7;
    CUresult result = cuOccupancyMaxActiveClusters(&clusters, function_of(code), &config);
    printf("clusters of %u: %d %d\n", width, result, clusters);
}

static void first_uses(bool as_library)
{
    for (unsigned i = 0; i < number; i++) {
        struct code code = load(as_library, "fold_word");
        launch(code, 0);
        show_attributes(code);
        launch(code, 0);
    }
}

static void functions(void)
{
    first_uses(false);
}

static void kernels(void)
{
    first_uses(true);
}

static void tuned_functions(void)
{
    for (unsigned i = 0; i < number; i++) {
        struct code code = load(false, "fold_word");
        OK(cuFuncSetAttribute(code.function, SHARED, 64 * KIB));
        launch(code, 64 * KIB);
        launch(code, 64 * KIB);
    }
}

// As cuBLAS prepares each of its kernels.
static void tuned_kernels(void)
{
    const CUfunction_attribute attributes[] = {SHARED,
                                               CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED};
    const int values[] = {64 * KIB, 1};
    for (unsigned i = 0; i <= number; i++) {
        struct code code = load(true, "fold_word");
        for (size_t k = 0; k < COUNT_OF(attributes); k++) {
            int before, after;
            OK(cuKernelGetAttribute(&before, attributes[k], code.kernel, 0));
            OK(cuKernelSetAttribute(attributes[k], values[k], code.kernel, 0));
            OK(cuKernelGetAttribute(&after, attributes[k], code.kernel, 0));
            printf("from %d to %d\n", before, after);
        }
        launch(code, 64 * KIB);
    }
}

static void unused_kernels(void)
{
    for (unsigned i = 0; i < number; i++)
        OK(cuKernelSetAttribute(SHARED, 64 * KIB, load(true, "fold_word").kernel, 0));
}

static void clusters(void)
{
    struct code code = load(false, "fold_word");
    for (unsigned width = 1; width <= number + 1; width++)
        show_clusters(code, width, 0);
}

static void unloading(void)
{
    struct code kept[] = {load(false, "fold_word"), load(true, "fold_word")};
    for (unsigned i = 0; i <= number; i++) {
        unload(load(i % 2, "add_to_each"));
        for (size_t k = 0; k < COUNT_OF(kept); k++) {
            show_attributes(kept[k]);
            launch(kept[k], 0);
        }
    }
}

// The client does not know the owner of a function that comes from a library's module.
static void borrow_function(struct code *code)
{
    OK(cuLibraryGetModule(&code->module, code->library));
    OK(cuModuleGetFunction(&code->function, code->module, "fold_word"));
    code->kernel = NULL;
}

// Each unloading makes the client learn the function anew, under the same handle.
static void relearning(void)
{
    struct code code = load(true, "fold_word");
    borrow_function(&code);
    for (unsigned i = 0; i < number; i++) {
        OK(cuFuncSetAttribute(code.function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, 1 + i % 7));
        OK(cuFuncSetAttribute(code.function, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_HEIGHT, 1 + i % 2));
        int width; // alone, since asking for another attribute would fetch it again
        OK(cuFuncGetAttribute(&width, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, code.function));
        printf("width: %d\n", width);
        unload(load(false, "add_to_each"));
    }
}

static void *take_step(void *random)
{
    static struct code codes[4];
    static const int sizes[] = {0, 60 * KIB, 100 * KIB, MIB};
    size_t slot = random_below(random, COUNT_OF(codes));
    struct code *code = &codes[slot];
    int size = sizes[random_below(random, COUNT_OF(sizes))];
    OK(cuCtxSetCurrent(context));
    if (!code->module && !code->library) {
        *code = load(slot % 2, random_below(random, 2) ? "fold_word" : "add_to_each");
        if (code->library && random_below(random, 2))
            borrow_function(code);
    }
    switch (random_below(random, 12)) {
    case 0:
        unload(*code);
        *code = (struct code){0};
        break;
    case 1:
    case 2:
        SHOW(cuFuncSetAttribute(function_of(*code), SHARED, size));
        break;
    case 3:
        if (code->kernel)
            SHOW(cuKernelSetAttribute(SHARED, size, code->kernel, 0));
        break;
    case 4:
        SHOW(cuFuncSetAttribute(function_of(*code), CARVEOUT, size / KIB));
        break;
    case 5:
        show_clusters(*code, random_below(random, 35), size);
        break;
    case 6:
    case 7:
        launch(*code, size);
        break;
    case 8:
        SHOW(cuFuncSetAttribute(function_of(*code), CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
                                (int)random_below(random, 2)));
        break;
    default:
        show_attributes(*code);
    }
    return NULL;
}

// Loads, sets, asks, launches and unloads at random, now and then from another thread.
static void walk(void)
{
    struct random random = {number};
    for (unsigned i = 0; i < WALK_STEPS; i++) {
        pthread_t thread;
        if (random_below(&random, 4))
            take_step(&random);
        else if (pthread_create(&thread, NULL, take_step, &random) || pthread_join(thread, NULL))
            exit(EXIT_FAILURE);
    }
}

static void mistakes(void)
{
    struct code module = load(false, "fold_word");
    struct code library = load(true, "fold_word");
    int value;
    SHOW(cuModuleGetFunction(&module.function, module.module, "absent"));
    SHOW(cuModuleGetFunction(NULL, module.module, "fold_word"));
    SHOW(cuFuncGetAttribute(&value, CU_FUNC_ATTRIBUTE_MAX, module.function));
    SHOW(cuFuncGetAttribute(NULL, SHARED, module.function));
    SHOW(cuKernelGetAttribute(&value, SHARED, library.kernel, 9));
    SHOW(cuKernelSetAttribute(SHARED, MIB, library.kernel, 0));

    // A library's module ends with it.
    CUmodule borrowed;
    CUfunction function;
    OK(cuLibraryGetModule(&borrowed, library.library));
    OK(cuModuleGetFunction(&function, borrowed, "add_to_each"));
    CUfunction derived = function_of(library);
    unload(library);
    unload(module);
    SHOW(cuFuncGetAttribute(&value, SHARED, function));
    SHOW(cuFuncGetAttribute(&value, SHARED, derived));
    SHOW(cuFuncGetAttribute(&value, SHARED, module.function));
}

int main(int argc, char **argv)
{
#define SCENE(name)                                                                                \
    {                                                                                              \
#name, name                                                                                \
    }
    static const struct {
        const char *name;
        void (*play)(void);
    } scenes[] = {SCENE(devices),
                  SCENE(odd_device_questions),
                  SCENE(functions),
                  SCENE(kernels),
                  SCENE(unused_kernels),
                  SCENE(clusters),
                  SCENE(mistakes),
                  SCENE(unloading),
                  SCENE(walk),
                  SCENE(relearning),
                  SCENE(tuned_functions),
                  SCENE(tuned_kernels)};
    size_t scene = 0;
    while (argc > 1 && scene < COUNT_OF(scenes) && strcmp(scenes[scene].name, argv[1]) != 0)
        scene++;
    if (argc < 2 || scene == COUNT_OF(scenes))
        return EXIT_FAILURE;
    number = argc > 2 ? strtoul(argv[2], NULL, 10) : 0;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuMemAlloc(&word, sizeof(unsigned)));
    OK(cuMemsetD32(word, 0, 1));
    scenes[scene].play();
    unsigned folded;
    OK(cuMemcpyDtoH(&folded, word, sizeof folded));
    printf("word: %u\n", folded);
    return EXIT_SUCCESS;
}
