// Clients for test_faults.py. They print a line at each step, and wait for a line to go on.
#include <dlfcn.h>
#include <sys/resource.h>

#include "cases.h"

static void pause_at(const char *step)
{
    puts(step);
    for (int got; (got = getchar()) != '\n' && got != EOF;)
        ;
}

ACTOR(print_result_of_init)
{
    printf("%d\n", cuInit(0));
    printf("%d\n", cuInit(0));
}

ACTOR(print_memory_in_use)
{
    size_t available, total;
    OK(cudaMemGetInfo(&available, &total));
    printf("%zu\n", (total - available) / GIB);
}

ACTOR(hold_memory_in_a_blocked_call)
{
    void *memory;
    Gate gate;
    OK(cudaMalloc(&memory, 3 * GIB));
    gate.hold(nullptr);
    puts("holding");
    cudaDeviceSynchronize();
}

// The child keeps whatever the library failed to close.
ACTOR(hold_memory_and_leave_a_child)
{
    void *memory;
    OK(cudaMalloc(&memory, 3 * GIB));
    in_child([] { pause_at("holding"); });
    pause();
}

static void expect_everything_fails(uint32_t *word, cudaEvent_t event)
{
    void *memory;
    uint32_t host;
    fold_word<<<1, 1>>>(word, 1);
    EXPECT(cudaGetLastError() != cudaSuccess);
    EXPECT(cudaMemsetAsync(word, 0, sizeof *word) != cudaSuccess);
    EXPECT(cudaEventQuery(event) != cudaSuccess && cudaEventQuery(event) != cudaErrorNotReady);
    EXPECT(cudaMalloc(&memory, 64) != cudaSuccess);
    EXPECT(cudaMemcpy(&host, word, sizeof host, cudaMemcpyDeviceToHost) != cudaSuccess);
    EXPECT(cudaDeviceSynchronize() != cudaSuccess);
}

// `lose` returns once it has seen the loss of the worker.
static void outlive_the_worker(const std::function<void(uint32_t *word)> &lose)
{
    uint32_t *word = device_words(1), *pinned = pinned_words(1);
    cudaEvent_t event = new_event();
    fold_word<<<1, 1>>>(word, 1);
    OK(cudaEventRecord(event));
    OK(cudaEventSynchronize(event));
    *pinned = 5;
    lose(word);
    expect_everything_fails(word, event);
    in_another_thread([&] { expect_everything_fails(word, event); });
    EXPECT_EQ(*pinned, 5);
}

ACTOR(lose_the_worker_while_idle)
{
    outlive_the_worker([](uint32_t *) { pause_at("ready"); });
}

ACTOR(lose_the_worker_while_waiting)
{
    outlive_the_worker([](uint32_t *) {
        Gate().hold(nullptr);
        puts("ready");
        in_threads(3, [](int) { EXPECT(cudaDeviceSynchronize() != cudaSuccess); });
    });
}

ACTOR(lose_the_worker_while_launching)
{
    outlive_the_worker([](uint32_t *word) {
        puts("ready");
        do {
            fold_word<<<1, 1>>>(word, 1);
            usleep(10);
        } while (cudaGetLastError() == cudaSuccess);
    });
}

ACTOR(lose_the_worker_while_polling)
{
    outlive_the_worker([](uint32_t *) {
        Gate().hold(nullptr);
        puts("ready");
        EXPECT(eventually([] { return cudaStreamQuery(nullptr) != cudaErrorNotReady; }));
    });
}

// The server refuses one of these launches. Whenever that is reported, no later one may have run.
ACTOR(print_launches_that_ran)
{
    uint32_t *count = pinned_words(1);
    cudaError_t error = cudaSuccess;
    for (int i = 0; i < 100 && !error; i++) {
        add_to_each<<<1, 1>>>(count, 1, 1);
        error = cudaGetLastError();
    }
    cudaError_t waited = cudaDeviceSynchronize();
    cudaError_t again = cudaDeviceSynchronize();
    let_others_run();
    printf("ran %u, error %d, then %d\n", load(count), error ? error : waited, again);
}

// Uses a little of everything that could leave a thread behind, and then rests.
ACTOR(work_and_then_idle)
{
    uint32_t *word = device_words(1), *alias;
    std::vector<uint32_t> registered(100);
    OK(cudaHostRegister(registered.data(), 400, cudaHostRegisterMapped));
    OK(cudaHostGetDevicePointer(&alias, registered.data(), 0));
    in_threads(2, [&](int id) {
        download(device_words(4 * MIB), 16 * MIB);
        store_word<<<1, 1>>>(alias + id, 1);
        OK(cudaLaunchHostFunc(
            nullptr, [](void *) {}, nullptr));
        cudaStreamQuery(nullptr);
    });
    OK(cudaDeviceSynchronize());
    pause_at("idle");
    fold_word<<<1, 1>>>(word, 4);
    EXPECT_EQ(read_word(word), 4);
}

ACTOR(pin_beyond_the_file_size_limit)
{
    void *memory;
    rlimit limit = {256 * MIB, 256 * MIB};
    uint32_t *word = device_words(1);
    OK(setrlimit(RLIMIT_FSIZE, &limit));
    EXPECT_EQ(cudaMallocHost(&memory, GIB), cudaErrorMemoryAllocation);
    uint32_t *small = pinned_words(1);
    *small = 3;
    OK(cudaMemcpy(word, small, sizeof *word, cudaMemcpyHostToDevice));
    EXPECT_EQ(read_word(word), 3);
}

ACTOR(call_what_cannot_be_forwarded)
{
    auto unregister = (CUresult(*)(void *))dlsym(RTLD_DEFAULT, "cuGraphicsUnregisterResource");
    uint32_t *word = device_words(1);
    for (int i = 0; i < 2; i++)
        EXPECT_EQ(unregister(word), CUDA_ERROR_NOT_SUPPORTED);
    EXPECT_EQ(read_word(word), 0);
}

ACTOR(ask_for_what_cannot_be_honoured)
{
    int supported;
    OK(cuInit(0));
    for (auto attribute :
         {CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED}) {
        OK(cuDeviceGetAttribute(&supported, attribute, 0));
        printf("%d\n", supported);
    }
}

// Prints a count that lives on the device: at once, and one higher for each line of input.
ACTOR(count_on_request)
{
    uint32_t *count = device_words(1);
    char line[16];
    do {
        printf("%u\n", read_word(count));
        fflush(stdout);
        add_to_words(count, 1, 1);
    } while (fgets(line, sizeof line, stdin));
}
