// A computation in which any call that is lost, repeated or reordered changes the result. Several
// threads take random steps, each on the device and in a model, and compare the two.
//
// `chain SEED [ROUNDS]` prints "started", runs that many rounds or until its input ends, and prints
// the number of rounds and a digest of everything that it read back.
#include <cuda.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "../random.h"
#include "base/numbers.h"
#include "kernels_ptx.h"

#define THREADS 3
#define STEPS_PER_ROUND 40
#define WORD_BITS 19
#define WORDS ((size_t)1 << WORD_BITS)
#define WORD sizeof(uint32_t)
#define BLOCK_THREADS 256

#define EXPECT(condition) expect(!(condition), #condition, __LINE__)
#define OK(call) expect(call, #call, __LINE__)

struct subflow {
    pthread_t thread;
    struct random dice;
    CUstream stream;
    CUdeviceptr device;
    uint32_t *model; // what `device` must hold
    uint32_t *pinned;
    uint32_t *pageable;
    // Kernels and host functions take turns to fold this word. It is atomic only because
    // ThreadSanitizer cannot see an order that another process keeps.
    _Atomic uint32_t *mapped;
    CUdeviceptr mapped_alias;
    uint32_t mapped_model;
    uint64_t digest;
};

struct stretch {
    size_t first;
    size_t count;
};

static CUcontext context;
static CUfunction fold_word;
static CUfunction add_to_each;

// All threads fold one word on one stream, in the order in which they get the lock.
static pthread_mutex_t common_lock = PTHREAD_MUTEX_INITIALIZER;
static CUstream common_stream;
static CUdeviceptr common_word;
static uint32_t common_model;

static void expect(int error, const char *what, int line)
{
    if (!error)
        return;
    fprintf(stderr, "chain.c:%d: %s failed (%d)\n", line, what, error);
    _exit(1);
}

static uint32_t folded(uint32_t word, uint32_t value)
{
    return word * 31 + value;
}

static void launch_fold(CUfunction kernel, CUstream stream, CUdeviceptr word, uint32_t value)
{
    OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&word, &value}, NULL));
}

static struct stretch any_stretch(struct subflow *subflow)
{
    size_t count = 1 + random_size(&subflow->dice, WORD_BITS);
    return (struct stretch){random_below(&subflow->dice, WORDS - count + 1), count};
}

static uint32_t *either_buffer(struct subflow *subflow)
{
    return random_below(&subflow->dice, 2) ? subflow->pinned : subflow->pageable;
}

static void fold_with(struct subflow *subflow, CUfunction kernel)
{
    for (uint64_t left = 1 + random_below(&subflow->dice, 50); left; left--) {
        size_t index = random_size(&subflow->dice, WORD_BITS);
        uint32_t value = (uint32_t)random_word(&subflow->dice);
        launch_fold(kernel, subflow->stream, subflow->device + index * WORD, value);
        subflow->model[index] = folded(subflow->model[index], value);
    }
}

static void fold_some(struct subflow *subflow)
{
    fold_with(subflow, fold_word);
}

static void fold_common(struct subflow *subflow)
{
    uint32_t value = (uint32_t)random_word(&subflow->dice);
    pthread_mutex_lock(&common_lock);
    launch_fold(fold_word, common_stream, common_word, value);
    common_model = folded(common_model, value);
    pthread_mutex_unlock(&common_lock);
}

static void add_to_stretch(struct subflow *subflow)
{
    struct stretch stretch = any_stretch(subflow);
    CUdeviceptr words = subflow->device + stretch.first * WORD;
    uint32_t count = (uint32_t)stretch.count;
    uint32_t amount = (uint32_t)random_word(&subflow->dice);
    OK(cuLaunchKernel(add_to_each, count / BLOCK_THREADS + 1, 1, 1, BLOCK_THREADS, 1, 1, 0,
                      subflow->stream, (void *[]){&words, &count, &amount}, NULL));
    for (size_t i = 0; i < count; i++)
        subflow->model[stretch.first + i] += amount;
}

static void upload(struct subflow *subflow)
{
    struct stretch stretch = any_stretch(subflow);
    size_t size = stretch.count * WORD;
    uint32_t *source = either_buffer(subflow) + stretch.first;
    random_fill(&subflow->dice, source, size);
    memcpy(subflow->model + stretch.first, source, size);
    OK(cuMemcpyHtoDAsync(subflow->device + stretch.first * WORD, source, size, subflow->stream));
    fold_some(subflow);
    OK(cuStreamSynchronize(subflow->stream));
}

static void check_stretch(struct subflow *subflow, struct stretch stretch, uint32_t *buffer)
{
    size_t size = stretch.count * WORD;
    uint32_t *target = memset(buffer + stretch.first, 0xee, size);
    OK(cuMemcpyDtoHAsync(target, subflow->device + stretch.first * WORD, size, subflow->stream));
    OK(cuStreamSynchronize(subflow->stream));
    EXPECT(memcmp(target, subflow->model + stretch.first, size) == 0);
    subflow->digest = hash_bytes(subflow->digest, target, size);
}

static void download(struct subflow *subflow)
{
    struct stretch stretch = any_stretch(subflow);
    check_stretch(subflow, stretch, either_buffer(subflow));
}

static void fold_on_host(void *argument)
{
    _Atomic uint32_t *word = argument;
    *word = folded(*word, 7);
}

static void fold_mapped(struct subflow *subflow)
{
    uint32_t value = (uint32_t)random_word(&subflow->dice);
    *subflow->mapped = folded(*subflow->mapped, 1);
    launch_fold(fold_word, subflow->stream, subflow->mapped_alias, value);
    OK(cuLaunchHostFunc(subflow->stream, fold_on_host, (void *)subflow->mapped));
    launch_fold(fold_word, subflow->stream, subflow->mapped_alias, value);
    OK(cuStreamSynchronize(subflow->stream));
    subflow->mapped_model =
        folded(folded(folded(folded(subflow->mapped_model, 1), value), 7), value);
    EXPECT(*subflow->mapped == subflow->mapped_model);
    subflow->digest = hash_word(subflow->digest, *subflow->mapped);
}

// A comment sets the image apart. Some recur, so a cache of images both hits and misses.
static void fold_with_new_module(struct subflow *subflow)
{
    size_t kind = random_size(&subflow->dice, 17);
    char *image;
    EXPECT(asprintf(&image, "%s// %0*d\n", KERNELS_PTX, (int)kind, 0) > 0);
    CUmodule module;
    CUfunction kernel;
    OK(cuModuleLoadData(&module, image));
    free(image);
    OK(cuModuleGetFunction(&kernel, module, "fold_word"));
    fold_with(subflow, kernel);
    OK(cuStreamSynchronize(subflow->stream));
    OK(cuModuleUnload(module));
}

static void *run_round(void *argument)
{
    static void (*const steps[])(struct subflow *) = {
        fold_some, fold_common, fold_common, add_to_stretch,       upload,
        download,  download,    fold_mapped, fold_with_new_module,
    };
    struct subflow *subflow = argument;
    OK(cuCtxSetCurrent(context));
    for (int i = 0; i < STEPS_PER_ROUND; i++)
        steps[random_below(&subflow->dice, COUNT_OF(steps))](subflow);
    return NULL;
}

static void prepare(struct subflow *subflow, uint64_t seed)
{
    *subflow = (struct subflow){
        .dice = {seed}, .model = calloc(WORDS, WORD), .pageable = calloc(WORDS, WORD)};
    EXPECT(subflow->model && subflow->pageable);
    OK(cuStreamCreate(&subflow->stream, CU_STREAM_NON_BLOCKING));
    OK(cuMemAlloc(&subflow->device, WORDS * WORD));
    OK(cuMemsetD32Async(subflow->device, 0, WORDS, subflow->stream));
    OK(cuMemHostAlloc((void **)&subflow->pinned, WORDS * WORD, 0));
    OK(cuMemHostAlloc((void **)&subflow->mapped, WORD, CU_MEMHOSTALLOC_DEVICEMAP));
    OK(cuMemHostGetDevicePointer(&subflow->mapped_alias, subflow->mapped, 0));
    *subflow->mapped = 0;
}

static void open_device(void)
{
    CUdevice device;
    CUmodule module;
    OK(cuInit(0));
    OK(cuDeviceGet(&device, 0));
    OK(cuDevicePrimaryCtxRetain(&context, device));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, KERNELS_PTX));
    OK(cuModuleGetFunction(&fold_word, module, "fold_word"));
    OK(cuModuleGetFunction(&add_to_each, module, "add_to_each"));
    OK(cuStreamCreate(&common_stream, CU_STREAM_NON_BLOCKING));
    OK(cuMemAlloc(&common_word, WORD));
    OK(cuMemsetD32Async(common_word, 0, 1, common_stream));
}

static void check_common_word(void)
{
    uint32_t word;
    OK(cuStreamSynchronize(common_stream));
    OK(cuMemcpyDtoH(&word, common_word, WORD));
    EXPECT(word == common_model);
}

static bool input_has_ended(void)
{
    return poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) > 0;
}

int main(int count, char **words)
{
    static struct subflow subflows[THREADS];
    EXPECT(count == 2 || count == 3);
    open_device();
    for (int i = 0; i < THREADS; i++)
        prepare(&subflows[i], strtoull(words[1], NULL, 10) * THREADS + i);
    puts("started");
    fflush(stdout);

    uint64_t rounds = 0;
    do {
        for (int i = 0; i < THREADS; i++)
            OK(pthread_create(&subflows[i].thread, NULL, run_round, &subflows[i]));
        for (int i = 0; i < THREADS; i++)
            OK(pthread_join(subflows[i].thread, NULL));
        check_common_word();
        rounds++;
    } while (count == 3 ? rounds < strtoull(words[2], NULL, 10) : !input_has_ended());

    uint64_t digest = 0;
    for (int i = 0; i < THREADS; i++) {
        check_stretch(&subflows[i], (struct stretch){0, WORDS}, subflows[i].pinned);
        digest = hash_word(digest, subflows[i].digest);
    }
    printf("%" PRIu64 " %016" PRIx64 "\n", rounds, digest);
    return 0;
}
