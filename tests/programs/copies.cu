// Copies from and to pageable memory, and fills.
#include "cases.h"

CASE(pageable_copies_of_every_size_arrive)
{
    auto *device = (uint8_t *)device_words(10 * MIB);
    // On both sides of each power of two, where a copy may change its route.
    for (size_t power = 2; power <= 32 * MIB; power *= power < MIB ? 2 : 32) {
        for (size_t size : {power - 1, power, power + 1}) {
            Bytes sent = noise(size + 3, size), back(size + 2, 0xee);
            OK(cudaMemcpy(device + 5, sent.data() + 3, size, cudaMemcpyHostToDevice));
            OK(cudaMemcpy(back.data() + 1, device + 5, size, cudaMemcpyDeviceToHost));
            EXPECT(memcmp(back.data() + 1, sent.data() + 3, size) == 0);
            EXPECT(back.front() == 0xee && back.back() == 0xee);
        }
    }
}

CASE(an_upload_has_left_its_buffer_on_return)
{
    cudaStream_t stream = new_stream();
    auto *device = (uint8_t *)device_words(16 * MIB);
    for (size_t size : {size_t(4), 3 * KIB, 100 * KIB, 9 * MIB}) {
        Bytes buffer(size);
        pause_microseconds<<<1, 1, 0, stream>>>(10000);
        for (uint32_t part = 0; part < 6; part++) {
            memcpy(buffer.data(), noise(size, part).data(), size);
            OK(cudaMemcpyAsync(device + part * size, buffer.data(), size, cudaMemcpyDefault,
                               stream));
        }
        memset(buffer.data(), 0, size);
        for (uint32_t part = 0; part < 6; part++) {
            OK(cudaMemcpyAsync(buffer.data(), device + part * size, size, cudaMemcpyDefault,
                               stream));
            EXPECT(buffer == noise(size, part));
        }
    }
}

CASE(a_small_upload_does_not_wait_for_its_stream)
{
    Gate gate;
    cudaStream_t stream = new_stream();
    uint32_t *words = device_words(50);
    gate.hold(stream);
    for (uint32_t i = 0; i < 50; i++)
        OK(cudaMemcpyAsync(words + i, &i, sizeof i, cudaMemcpyHostToDevice, stream));
    gate.open();
    OK(cudaStreamSynchronize(stream));
    for (uint32_t i = 0; i < 50; i++)
        EXPECT_EQ(read_word(words + i), i);
}

CASE(threads_copy_at_the_same_time)
{
    in_threads(4, [](int id) {
        const size_t size = 3 * MIB + 4 * id;
        cudaStream_t stream = new_stream();
        uint32_t *device = device_words(size / 4);
        for (uint32_t round = 0; round < 4; round++) {
            Bytes sent = noise(size, id * 10 + round), back(size);
            OK(cudaMemcpyAsync(device, sent.data(), size, cudaMemcpyHostToDevice, stream));
            OK(cudaMemcpyAsync(back.data(), device, size, cudaMemcpyDeviceToHost, stream));
            EXPECT(back == sent);
        }
    });
}

CASE(rows_are_copied_and_the_gaps_between_them_kept)
{
    for (size_t height : {1, 7, 9000}) {
        const size_t width = 1001, from_pitch = 1100, to_pitch = 1027;
        Bytes from = noise(from_pitch * height, 1), to = noise(to_pitch * height, 2), wanted = to;
        uint8_t *device;
        size_t pitch;
        OK(cudaMallocPitch(&device, &pitch, width, height));
        OK(cudaMemcpy2D(device, pitch, from.data(), from_pitch, width, height, cudaMemcpyDefault));
        OK(cudaMemset2D(device + 10, pitch, 0x5a, 20, height));
        OK(cudaMemcpy2D(to.data(), to_pitch, device, pitch, width, height, cudaMemcpyDeviceToHost));
        for (size_t y = 0; y < height; y++) {
            memcpy(&wanted[y * to_pitch], &from[y * from_pitch], width);
            memset(&wanted[y * to_pitch + 10], 0x5a, 20);
        }
        EXPECT(to == wanted);
    }
}

CASE(a_box_is_copied_from_the_middle_of_a_volume)
{
    for (size_t side : {12, 200}) {
        Bytes from = noise(side * side * side, 3), to = noise(from.size(), 4), wanted = to;
        cudaExtent box = make_cudaExtent(side - 5, side - 4, side - 3);
        cudaMemcpy3DParms up = {}, down = {};
        OK(cudaMalloc3D(&up.dstPtr, box));
        up.srcPtr = make_cudaPitchedPtr(from.data(), side, side, side);
        up.srcPos = make_cudaPos(3, 2, 1);
        down.srcPtr = up.dstPtr;
        down.dstPtr = make_cudaPitchedPtr(to.data(), side, side, side);
        down.dstPos = make_cudaPos(1, 4, 2);
        up.extent = down.extent = box;
        up.kind = cudaMemcpyHostToDevice;
        down.kind = cudaMemcpyDeviceToHost;
        OK(cudaMemcpy3DAsync(&up));
        OK(cudaMemcpy3D(&down));
        for (size_t z = 0; z < box.depth; z++)
            for (size_t y = 0; y < box.height; y++)
                memcpy(&wanted[((z + 2) * side + y + 4) * side + 1],
                       &from[((z + 1) * side + y + 2) * side + 3], box.width);
        EXPECT(to == wanted);
    }
}

CASE(fills_write_their_own_width)
{
    uint32_t *words = device_words(4);
    auto address = (CUdeviceptr)words;
    OK(cuMemsetD32(address, 0x01020304, 3));
    OK(cuMemsetD16Async(address + 6, 0x0506, 2, nullptr));
    OK(cuMemsetD8Async(address + 13, 0x07, 2, nullptr));
    EXPECT(download(words, 16) == Bytes{4, 3, 2, 1, 4, 3, 6, 5, 6, 5, 2, 1, 0, 7, 7, 0});
}

// Larger than a gateway's stretch, and than all the slots of its staging.
constexpr size_t LARGE_COPY_BYTES = 83 * MIB + 4;

CASE(large_copies_keep_their_place_in_the_stream)
{
    const size_t count = LARGE_COPY_BYTES / sizeof(uint32_t);
    uint32_t *device = device_words(count), *pinned = pinned_words(count);
    std::vector<uint32_t> pageable(count);
    cudaStream_t stream = new_stream();
    OK(cudaDeviceSynchronize());
    for (size_t i = 0; i < count; i++)
        pinned[i] = i;
    for (uint32_t *host : {pinned, pageable.data()}) {
        OK(cudaMemcpyAsync(device, pinned, LARGE_COPY_BYTES, cudaMemcpyHostToDevice, stream));
        add_to_words(device, count, 1, stream);
        OK(cudaMemcpyAsync(host, device, LARGE_COPY_BYTES, cudaMemcpyDeviceToHost, stream));
    }
    OK(cudaStreamSynchronize(stream));
    OK(cudaMemset(device, 0, LARGE_COPY_BYTES));
    OK(cudaMemcpy(device, pageable.data(), LARGE_COPY_BYTES, cudaMemcpyHostToDevice));
    OK(cudaMemcpy(pinned, device, LARGE_COPY_BYTES, cudaMemcpyDeviceToHost));
    size_t right = 0;
    while (right < count && pinned[right] == right + 2)
        right++;
    EXPECT_EQ(right, count);
}

CASE(a_large_copy_out_of_bounds_changes_nothing)
{
    const size_t count = LARGE_COPY_BYTES / sizeof(uint32_t);
    uint32_t *device = device_words(count / 2), *pinned = pinned_words(count);
    pinned[0] = 1;
    EXPECT_EQ(cudaMemcpy(device, pinned, LARGE_COPY_BYTES, cudaMemcpyHostToDevice),
              cudaErrorInvalidValue);
    EXPECT_EQ(cudaMemcpy(pinned, device, LARGE_COPY_BYTES, cudaMemcpyDeviceToHost),
              cudaErrorInvalidValue);
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(pinned[0], 1);
    EXPECT_EQ(read_word(device), 0);
}

CASE(a_fault_ends_a_large_download_behind_it)
{
    uint32_t *device = device_words(LARGE_COPY_BYTES / sizeof(uint32_t));
    Bytes host = download(device, LARGE_COPY_BYTES);
    pause_microseconds<<<1, 1>>>(20000);
    store_word<<<1, 1>>>(nullptr, 1);
    EXPECT_EQ(cudaMemcpy(host.data(), device, host.size(), cudaMemcpyDeviceToHost),
              cudaErrorIllegalAddress);
}

// The same weights each time, and then batches that differ.
ACTOR(load_weights_and_batches)
{
    const size_t sizes[] = {6 * MIB, 9 * MIB + 123, 2 * MIB, 7 * MIB};
    std::vector<std::pair<void *, Bytes>> tensors;
    cudaStream_t stream = new_stream();
    for (size_t size : sizes) {
        void *place;
        OK(cudaMalloc(&place, size));
        tensors.emplace_back(place, noise(size, size));
    }
    for (auto &[place, bytes] : tensors) {
        Bytes source = bytes;
        OK(cudaMemcpyAsync(place, source.data(), source.size(), cudaMemcpyHostToDevice, stream));
        memset(source.data(), 0, source.size());
    }
    OK(cudaStreamSynchronize(stream));
    for (auto &[place, bytes] : tensors)
        EXPECT(download(place, bytes.size()) == bytes);
    for (uint32_t batch = 0; batch < 2; batch++) {
        Bytes bytes = noise(2 * MIB, getpid() + batch);
        OK(cudaMemcpy(tensors[0].first, bytes.data(), bytes.size(), cudaMemcpyHostToDevice));
    }
}
