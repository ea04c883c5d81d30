// Host memory that the GPU uses, in the ways that would show a stale copy of it.
#include <algorithm>
#include <sys/mman.h>

#include "../random.h"
#include "cases.h"

namespace coherence
{

struct Buffer {
    uint32_t *words;
    std::vector<uint32_t> model; // as it will be when the stream has drained
    bool on_host;
    bool for_kernels;
};

struct Raise {
    uint32_t *words;
    size_t count;
};

void raise_on_host(void *argument)
{
    auto *raise = static_cast<Raise *>(argument);
    for (size_t i = 0; i < raise->count; i++)
        raise->words[i] += 7;
    delete raise;
}

// Random work on one stream, beside a model of what it must do.
struct Trial {
    static constexpr size_t SIZES[] = {100, 20000, 330000};

    struct random dice;
    cudaStream_t stream = new_stream();
    cudaEvent_t event = new_event();
    std::vector<Buffer> buffers;
    bool drained = true;

    explicit Trial(uint64_t seed) : dice{seed}
    {
        for (size_t count : SIZES) {
            // Not from the heap, which a sanitizer puts at the same address in the worker.
            void *pages = mmap(NULL, (count + 1) * sizeof(uint32_t), PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            uint32_t *managed, *own = static_cast<uint32_t *>(pages) + 1;
            OK(cudaMallocManaged(&managed, count * sizeof *managed));
            OK(cudaHostRegister(own, count * sizeof *own, cudaHostRegisterDefault));
            std::fill_n(managed, count, 0);
            for (uint32_t *words : {pinned_words(count), pinned_words(count), managed, own})
                buffers.push_back({words, std::vector<uint32_t>(count), true, false});
            buffers.push_back({device_words(count), std::vector<uint32_t>(count), false, true});
        }
        OK(cudaDeviceSynchronize());
    }

    size_t below(size_t limit)
    {
        return random_below(&dice, limit);
    }

    Buffer &any(bool on_host)
    {
        for (;;)
            if (Buffer &buffer = buffers[below(buffers.size())]; buffer.on_host == on_host)
                return buffer;
    }

    void copy(Buffer &to, Buffer &from)
    {
        size_t most = std::min(to.model.size(), from.model.size());
        size_t count = below(2) ? most : 1 + below(most);
        size_t at = below(to.model.size() - count + 1),
               source = below(from.model.size() - count + 1);
        OK(cudaMemcpyAsync(to.words + at, from.words + source, count * sizeof *to.words,
                           cudaMemcpyDefault, stream));
        std::copy_n(&from.model[source], count, &to.model[at]);
        drained = false;
    }

    void raise(Buffer &buffer, bool by_kernel)
    {
        size_t at = below(buffer.model.size()), count = 1 + below(buffer.model.size() - at);
        if (by_kernel)
            add_to_words(buffer.words + at, count, 7, stream);
        else if (drained)
            raise_on_host(new Raise{buffer.words + at, count});
        else
            OK(cudaLaunchHostFunc(stream, raise_on_host, new Raise{buffer.words + at, count}));
        drained &= !by_kernel;
        for (size_t i = at; i < at + count; i++)
            buffer.model[i] += 7;
    }

    void wait_and_check()
    {
        OK(cudaEventRecord(event, stream));
        if (size_t way = below(3); way == 0)
            OK(cudaStreamSynchronize(stream));
        else if (way == 1)
            OK(cudaEventSynchronize(event));
        else
            EXPECT(eventually([&] { return cudaEventQuery(event) == cudaSuccess; }));
        drained = true;
        for (const Buffer &buffer : buffers)
            EXPECT(!buffer.on_host ||
                   std::equal(buffer.model.begin(), buffer.model.end(), buffer.words));
    }

    // Host buffers reach kernels one by one, so that many steps see them before and after.
    void step()
    {
        size_t choice = below(20);
        Buffer &host = any(true), &device = any(false);
        host.for_kernels |= below(30) == 0;
        if (choice < 6)
            copy(device, host);
        else if (choice < 12)
            copy(host, device);
        else if (choice < 15)
            raise(host.for_kernels ? host : device, true);
        else if (choice < 17 || (choice == 17 && drained))
            raise(host, false);
        else
            wait_and_check();
    }
};

} // namespace coherence

CASE(random_copies_kernels_and_host_functions_agree_with_a_model)
{
    const char *seeds = getenv("CULVERT_TEST_SEEDS");
    for (int seed = 0; seed < (seeds ? atoi(seeds) : 2); seed++) {
        coherence::Trial trial(seed);
        for (int step = 0; step < 250; step++)
            trial.step();
        trial.wait_and_check();
        OK(cudaDeviceReset());
        for (size_t i = 3; i < trial.buffers.size(); i += 5)
            munmap(trial.buffers[i].words - 1, (trial.buffers[i].model.size() + 1) * 4);
    }
}

CASE(a_large_source_may_be_filled_while_its_stream_is_held)
{
    const size_t count = MIB;
    uint32_t *source = pinned_words(count), *device = device_words(count);
    cudaStream_t stream = new_stream();
    OK(cudaDeviceSynchronize());
    Gate gate;
    gate.hold(stream);
    OK(cudaMemcpyAsync(device, source, count * sizeof *source, cudaMemcpyHostToDevice, stream));
    let_others_run();
    std::fill_n(source, count, 5);
    gate.open();
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(device) + read_word(device + count - 1), 10);
}

CASE(a_download_arrives_unasked_and_may_be_answered)
{
    uint32_t *host = pinned_words(1), *device = device_words(1);
    cudaStream_t stream = new_stream();
    OK(cudaDeviceSynchronize());
    for (uint32_t round = 1; round <= 20; round++) {
        add_to_words(device, 1, 1, stream);
        OK(cudaMemcpyAsync(host, device, sizeof *host, cudaMemcpyDeviceToHost, stream));
        EXPECT(eventually([&] { return load(host) == 100 * round - 99; }));
        store(host, 100 * round);
        OK(cudaMemcpyAsync(device, host, sizeof *host, cudaMemcpyHostToDevice, stream));
    }
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(device), 2000);
}

CASE(a_kernel_uses_a_pointer_from_the_end_of_a_large_upload)
{
    const size_t count = MIB;
    uint32_t *target = pinned_words(MIB), **device;
    std::vector<uint32_t *> table(count);
    table.back() = target + 9;
    OK(cudaMalloc(&device, count * sizeof *device));
    OK(cudaMemcpy(device, table.data(), count * sizeof *device, cudaMemcpyHostToDevice));
    uint32_t **link = device + count - 1, value = 77;
    void *arguments[] = {&link, &value};
    OK(cudaLaunchKernel((void *)store_through_link, 1, 1, arguments, 0, nullptr));
    OK(cudaDeviceSynchronize());
    EXPECT_EQ(target[9], 77);
}

CASE(a_small_upload_is_there_for_other_threads_after_its_wait)
{
    uint32_t *device = device_words(1);
    cudaStream_t stream = new_stream(), other = new_stream();
    for (uint32_t round = 1; round <= 50; round++) {
        OK(cudaDeviceSynchronize());
        OK(cudaMemcpyAsync(device, &round, sizeof round, cudaMemcpyHostToDevice, stream));
        OK(cudaStreamSynchronize(stream));
        in_another_thread([&] {
            uint32_t seen = 0;
            OK(cudaMemcpyAsync(&seen, device, sizeof seen, cudaMemcpyDeviceToHost, other));
            OK(cudaStreamSynchronize(other));
            EXPECT_EQ(seen, round);
        });
    }
}

// A kernel stores 77 through a pointer that no call has shown. Prints the wait's result and the
// word.
static void store_through(uint32_t *link, const uint32_t *target)
{
    store_through_link<<<1, 1>>>((uint32_t **)link, 77);
    cudaError_t result = cudaDeviceSynchronize();
    printf("%d %u\n", result, *target);
}

ACTOR(store_through_an_address_in_two_halves)
{
    uint32_t *target = pinned_words(MIB), *link = device_words(2);
    store_word<<<1, 1>>>(link, (uint32_t)(uintptr_t)target);
    store_word<<<1, 1>>>(link + 1, (uint32_t)((uintptr_t)target >> 32));
    store_through(link, target);
}

ACTOR(store_through_an_address_in_a_packed_record)
{
    uint32_t *target = managed_words(MIB), *packed = device_words(3), *link = device_words(2);
    uint32_t record[3] = {1};
    memcpy(record + 1, &target, sizeof target);
    OK(cudaMemcpy(packed, record, sizeof record, cudaMemcpyHostToDevice));
    OK(cudaMemcpy(link, packed + 1, sizeof target, cudaMemcpyDeviceToDevice));
    store_through(link, target);
}

ACTOR(store_through_an_address_that_was_registered_later)
{
    uint32_t *target = map_words(PAGE), *link = device_words(2);
    OK(cudaMemcpy(link, &target, sizeof target, cudaMemcpyHostToDevice));
    OK(cudaHostRegister(target, PAGE, cudaHostRegisterDefault));
    store_through(link, target);
}

// The free waits for an upload, which is the first to show the address of other pinned memory.
// Prints the word that a later kernel has stored there.
ACTOR(free_behind_an_upload_of_an_address)
{
    uint32_t *target = pinned_words(MIB), *source = pinned_words(MIB);
    uint32_t *link = device_words(2), *unwanted = device_words(1);
    cudaStream_t stream = new_stream();
    memcpy(source, &target, sizeof target);
    OK(cudaLaunchHostFunc(
        stream, [](void *) { usleep(500000); }, nullptr));
    OK(cudaMemcpyAsync(link, source, sizeof target, cudaMemcpyHostToDevice, stream));
    OK(cudaFree(unwanted));
    store_through(link, target);
}

CASE(an_event_is_complete_once_its_stream_has_been_waited_for)
{
    cudaStream_t stream = new_stream();
    cudaEvent_t event = new_event();
    for (int round = 0; round < 20; round++) {
        OK(cudaEventRecord(event, stream));
        OK(cudaStreamSynchronize(stream));
        OK(cudaEventQuery(event));
    }
}

CASE(a_wait_after_a_small_upload_covers_the_blocking_streams)
{
    uint32_t *device = device_words(1), *host = pinned_words(1), value = 1;
    cudaStream_t blocking = new_stream(cudaStreamDefault);
    for (uint32_t round = 1; round <= 3; round++) {
        pause_microseconds<<<1, 1, 0, blocking>>>(20000);
        store_word<<<1, 1, 0, blocking>>>(host, round);
        if (round > 1)
            OK(cudaStreamSynchronize(nullptr));
        OK(cudaMemcpyAsync(device, &value, sizeof value, cudaMemcpyHostToDevice));
        OK(cudaStreamSynchronize(nullptr));
        EXPECT_EQ(load(host), round);
    }
}
