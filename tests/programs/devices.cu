// Several devices.
#include "cases.h"

static void need_two_devices()
{
    int count;
    OK(cudaGetDeviceCount(&count));
    if (count < 2)
        skip("there is only one device");
}

static int device_of(const void *pointer)
{
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, pointer));
    return attributes.device;
}

CASE(threads_use_a_device_each)
{
    need_two_devices();
    in_threads(2, [](int device) {
        int current;
        OK(cudaSetDevice(device));
        uint32_t *word = device_words(1), wanted = 0;
        for (uint32_t i = 0; i < 100; wanted = folded(wanted, i++))
            fold_word<<<1, 1>>>(word, i);
        OK(cudaGetDevice(&current));
        EXPECT(current == device && device_of(word) == device);
        EXPECT_EQ(read_word(word), wanted);
    });
}

CASE(work_moves_between_devices)
{
    need_two_devices();
    uint32_t *first = device_words(1), *pinned = pinned_words(1);
    cudaEvent_t copied = new_event();
    OK(cudaSetDevice(1));
    uint32_t *second = device_words(1);
    cudaStream_t stream = new_stream();
    OK(cudaSetDevice(0));
    pause_microseconds<<<1, 1>>>(10000);
    fold_word<<<1, 1>>>(first, 1);
    OK(cudaMemcpyPeerAsync(second, 1, first, 0, sizeof *first));
    OK(cudaEventRecord(copied));
    OK(cudaSetDevice(1));
    OK(cudaStreamWaitEvent(stream, copied));
    fold_word<<<1, 1, 0, stream>>>(second, 2);
    OK(cudaMemcpyAsync(pinned, second, sizeof *second, cudaMemcpyDeviceToHost, stream));
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(*pinned, folded(1, 2));
}

CASE(an_event_belongs_to_its_device)
{
    need_two_devices();
    cudaEvent_t event = new_event();
    OK(cudaEventRecord(event));
    OK(cudaSetDevice(1));
    EXPECT_EQ(cudaEventRecord(event, new_stream()), cudaErrorInvalidResourceHandle);
    OK(cudaDeviceSynchronize());
}

CASE(a_kernels_attributes_are_set_for_one_device)
{
    need_two_devices();
    OK(cudaFuncSetAttribute(do_nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, 60 * KIB));
    for (int device : {0, 0, 1, 0}) {
        OK(cudaSetDevice(device));
        do_nothing<<<1, 1, 60 * KIB>>>();
        EXPECT_EQ(cudaGetLastError(), device ? cudaErrorInvalidValue : cudaSuccess);
    }
}

CASE(peer_access_opens_another_devices_memory)
{
    int can;
    need_two_devices();
    OK(cudaDeviceCanAccessPeer(&can, 1, 0));
    if (!can)
        skip("the devices cannot reach each other");
    uint32_t *word = device_words(1);
    OK(cudaSetDevice(1));
    OK(cudaDeviceEnablePeerAccess(0, 0));
    EXPECT_EQ(cudaDeviceEnablePeerAccess(0, 0), cudaErrorPeerAccessAlreadyEnabled);
    store_word<<<1, 1>>>(word, 6);
    EXPECT_EQ(read_word(word), 6);
}

// Programs set the variable as late as this, after they have asked for the driver's version.
ACTOR(list_buses_of_late_choice)
{
    int number;
    OK(cuDriverGetVersion(&number));
    if (getenv("LATE_CHOICE"))
        setenv("CUDA_VISIBLE_DEVICES", getenv("LATE_CHOICE"), true);
    CUresult result = cuInit(0);
    if (result) {
        printf("error %d\n", result);
        return;
    }
    OK(cuDeviceGetCount(&number));
    for (int device = 0, bus; device < number; device++) {
        OK(cuDeviceGetAttribute(&bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device));
        printf("%d\n", bus);
    }
}
