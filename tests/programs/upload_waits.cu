// Each actor ends with a small upload and a wait for it, which test_upload_waits.py looks up.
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
