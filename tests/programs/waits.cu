// Waits that may need no round trip. test_waits.py looks up how each actor's last one travelled.
#include "cases.h"

static void upload_and_wait(uint32_t *target, cudaStream_t stream)
{
    uint32_t value = 7;
    OK(cudaMemcpyAsync(target, &value, sizeof value, cudaMemcpyHostToDevice, stream));
    OK(cudaStreamSynchronize(stream));
}

static void upload_after(const std::function<void(uint32_t *target, cudaStream_t other)> &prepare)
{
    uint32_t *target = device_words(2);
    cudaStream_t stream = new_stream(), other = new_stream();
    OK(cudaDeviceSynchronize());
    prepare(target, other);
    OK(cudaStreamSynchronize(stream));
    upload_and_wait(target, stream);
}

ACTOR(upload_to_an_idle_device)
{
    upload_after([](uint32_t *, cudaStream_t) {});
}

ACTOR(upload_after_another)
{
    uint32_t *target = device_words(2);
    OK(cudaDeviceSynchronize());
    upload_and_wait(target, nullptr);
    upload_and_wait(target + 1, nullptr);
}

// As llama.cpp sets each input of a token. It never waits for the legacy stream itself.
ACTOR(upload_from_pinned_memory)
{
    uint32_t *target = device_words(2), *source = pinned_words(1);
    OK(cudaMemsetAsync(target, 0, sizeof *target));
    for (uint32_t i = 0; i < 2; i++) {
        *source = i + 1;
        OK(cudaMemcpyAsync(target + i, source, sizeof *source, cudaMemcpyDefault,
                           cudaStreamPerThread));
        OK(cudaStreamSynchronize(cudaStreamPerThread));
    }
}

ACTOR(upload_beside_plain_work)
{
    upload_after([](uint32_t *target, cudaStream_t other) {
        OK(cudaMemsetAsync(target + 1, 0, sizeof *target, other));
    });
}

ACTOR(upload_beside_a_polling_kernel)
{
    Gate gate;
    upload_after([&](uint32_t *, cudaStream_t other) { gate.hold(other); });
    gate.open();
    OK(cudaDeviceSynchronize());
}

ACTOR(upload_beside_a_host_function)
{
    static uint32_t released;
    upload_after([](uint32_t *, cudaStream_t other) {
        auto hold = [](void *) { EXPECT(eventually([] { return load(&released); })); };
        OK(cudaLaunchHostFunc(other, hold, nullptr));
    });
    store(&released, 1);
    OK(cudaDeviceSynchronize());
}

ACTOR(upload_beside_work_of_another_context)
{
    upload_after([](uint32_t *, cudaStream_t) {
        CUcontext context;
        OK(cuCtxCreate(&context, nullptr, 0, 0));
        cudaStream_t foreign = new_stream();
        CUevent event;
        OK(cuEventCreate(&event, 0));
        OK(cuCtxPopCurrent(&context));
        OK(cuEventRecord(event, foreign));
        OK(cuCtxSynchronize());
    });
}

ACTOR(upload_to_shared_memory)
{
    upload_after([](uint32_t *target, cudaStream_t) {
        cudaIpcMemHandle_t handle;
        OK(cudaIpcGetMemHandle(&handle, target));
        OK(cudaDeviceSynchronize());
    });
}

ACTOR(upload_to_pool_memory)
{
    uint32_t *target;
    OK(cudaMallocAsync(&target, sizeof *target, nullptr));
    OK(cudaDeviceSynchronize());
    upload_and_wait(target, nullptr);
}

ACTOR(wait_for_the_only_busy_stream_and_then_the_device)
{
    uint32_t *words = device_words(2);
    cudaStream_t stream = new_stream();
    OK(cudaMemsetAsync(words, 0, sizeof *words));
    OK(cudaDeviceSynchronize());
    for (int i = 0; i < 2; i++)
        OK(cudaMemsetAsync(words + i, 0, sizeof *words, stream));
    OK(cudaStreamSynchronize(stream));
    OK(cudaDeviceSynchronize());
}

CASE(only_work_behind_the_legacy_streams_shows_that_it_has_finished)
{
    uint32_t *word = device_words(1);
    cudaStream_t blocking, apart;
    OK(cudaStreamCreate(&blocking));
    OK(cudaStreamCreateWithFlags(&apart, cudaStreamNonBlocking));
    for (int round = 0; round < 3; round++) {
        Gate gate;
        OK(cudaMemsetAsync(word, 0, sizeof *word, blocking));
        cudaEvent_t before;
        OK(cudaEventCreate(&before));
        OK(cudaEventRecord(before, blocking));
        gate.hold(nullptr);
        OK(cudaMemsetAsync(word, 1, sizeof *word, blocking));
        OK(cudaEventSynchronize(before));
        OK(cudaMemsetAsync(word, 2, sizeof *word, apart));
        OK(cudaStreamSynchronize(apart));
        EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
        gate.open();
        OK(cudaStreamSynchronize(blocking));
        OK(cudaStreamQuery(nullptr));
    }
}

// `start` runs the slow work somewhere. Later rounds find its launches known, and so queued.
static void expect_device_wait_to_cover(
    cudaStream_t quick, const std::function<void(const std::function<void(cudaStream_t)> &)> &start)
{
    uint32_t *device = device_words(1), *host = pinned_words(1);
    for (uint32_t round = 1; round <= 5; round++) {
        OK(cudaDeviceSynchronize());
        if (round % 2)
            OK(cudaMemsetAsync(device, 0, sizeof *device, quick));
        start([&](cudaStream_t slow) {
            pause_microseconds<<<1, 1, 0, slow>>>(20000);
            store_word<<<1, 1, 0, slow>>>(host, round);
        });
        if (round > 3)
            OK(cudaMemsetAsync(device, 0, sizeof *device, quick));
        in_another_thread([&] {
            OK(cudaSetDevice(0));
            OK(cudaStreamSynchronize(quick));
        });
        OK(cudaDeviceSynchronize());
        EXPECT_EQ(load(host), round);
    }
}

CASE(a_device_wait_covers_the_stream_that_was_not_waited_for)
{
    cudaStream_t slow = new_stream();
    expect_device_wait_to_cover(new_stream(), [&](auto &work) { work(slow); });
}

CASE(a_device_wait_covers_a_destroyed_stream)
{
    expect_device_wait_to_cover(new_stream(), [](auto &work) {
        cudaStream_t slow = new_stream();
        work(slow);
        OK(cudaStreamDestroy(slow));
    });
}

CASE(a_device_wait_covers_the_streams_of_ended_threads)
{
    expect_device_wait_to_cover(cudaStreamPerThread, [](auto &work) {
        in_another_thread([&] { work(cudaStreamPerThread); });
    });
}

CASE(a_stream_that_was_waited_for_reads_as_idle)
{
    uint32_t *device = device_words(2);
    cudaStream_t stream = new_stream(), other = new_stream();
    for (int round = 0; round < 200; round++) {
        OK(cudaDeviceSynchronize());
        upload_and_wait(device, stream);
        OK(cudaMemsetAsync(device + 1, 0, sizeof *device, other));
        OK(cudaStreamQuery(stream));
    }
}

CASE(a_wait_after_a_successful_query_prints_what_kernels_said)
{
    cudaStream_t stream = new_stream(), idle = new_stream();
    cudaEvent_t event = new_event();
    std::function<cudaError_t()> queries[] = {[&] { return cudaStreamQuery(stream); },
                                              [&] { return cudaEventQuery(event); }};
    std::function<cudaError_t()> waits[] = {
        [&] { return cudaStreamSynchronize(stream); }, [&] { return cudaStreamSynchronize(idle); },
        [&] { return cudaEventSynchronize(event); }, [&] { return cudaDeviceSynchronize(); }};
    int output = memfd_create("output", 0);
    EXPECT_EQ(dup2(output, STDOUT_FILENO), STDOUT_FILENO);
    for (auto &query : queries) {
        for (auto &wait : waits) {
            off_t before = lseek(output, 0, SEEK_END);
            say_number<<<1, 1, 0, stream>>>(7);
            OK(cudaEventRecord(event, stream));
            EXPECT(eventually([&] { return query() == cudaSuccess; }));
            OK(wait());
            fflush(stdout);
            EXPECT_EQ(lseek(output, 0, SEEK_END) - before, strlen("the device says 7\n"));
        }
    }
}

CASE(an_event_of_a_whole_context_covers_its_work_while_another_is_current)
{
    CUcontext busy, other;
    Gate gate;
    cudaStream_t stream = new_stream();
    cudaEvent_t event = new_event();
    OK(cuCtxGetCurrent(&busy));
    OK(cudaEventRecord(event, stream));
    OK(cudaDeviceSynchronize());
    OK(cuCtxCreate(&other, nullptr, 0, 0));
    OK(cuCtxPushCurrent(busy));
    gate.hold(stream);
    OK(cuCtxPopCurrent(&busy));
    OK(cuCtxRecordEvent(busy, event));
    OK(cuCtxSynchronize());
    EXPECT_EQ(cuEventQuery(event), CUDA_ERROR_NOT_READY);
    gate.open();
    OK(cuEventSynchronize(event));
}

ACTOR(launch_beside_a_capture)
{
    uint32_t *device = device_words(1);
    cudaStream_t capturing = new_stream(), stream = new_stream();
    cudaGraph_t graph;
    fold_word<<<1, 1, 0, stream>>>(device, 1);
    OK(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeGlobal));
    fold_word<<<1, 1, 0, capturing>>>(device, 2);
    fold_word<<<1, 1, 0, stream>>>(device, 3);
    OK(cudaStreamEndCapture(capturing, &graph));
}

// test_waits.py reads how these calls travel.
ACTOR(ask_again_for_what_may_have_changed)
{
    uint32_t *device = device_words(1);
    int mode;
    for (int round = 0; round < 2; round++) {
        OK(cuDeviceGetAttribute(&mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 0));
        OK(cudaDeviceSetLimit(cudaLimitStackSize, 2 * KIB));
        for (int launch = 0; launch < 2; launch++)
            fold_word<<<1, 1>>>(device, 1);
    }
}
