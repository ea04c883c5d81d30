// Work runs in the order in which its calls returned, and a thread that waits holds up no other.
#include <condition_variable>
#include <mutex>
#include <thread>

#include "cases.h"

// Three threads take turns. Nothing but the program's own lock orders their calls.
static void take_turns(uint32_t turns, const std::function<void(uint32_t turn)> &act)
{
    const int threads = 3;
    std::mutex mutex;
    std::condition_variable passed;
    uint32_t now = 0;
    in_threads(threads, [&](int id) {
        for (uint32_t turn = id; turn < turns; turn += threads) {
            std::unique_lock<std::mutex> lock(mutex);
            passed.wait(lock, [&] { return now == turn; });
            act(turn);
            now++;
            passed.notify_all();
        }
    });
}

// Bursts of unequal length, so that one thread's calls are still queued when the next starts.
static void fold_burst(uint32_t *word, uint32_t &wanted, uint32_t turn, cudaStream_t stream)
{
    for (uint32_t i = 0; i < 1 + turn % 4 * 5; i++) {
        fold_word<<<1, 1, 0, stream>>>(word, turn + i);
        wanted = folded(wanted, turn + i);
    }
}

CASE(threads_share_a_stream)
{
    uint32_t *word = device_words(1), wanted = 0;
    cudaStream_t stream = new_stream();
    take_turns(300, [&](uint32_t turn) { fold_burst(word, wanted, turn, stream); });
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(read_word(word), wanted);
}

CASE(threads_pass_work_on_through_one_event)
{
    uint32_t *word = device_words(1), wanted = 0;
    cudaStream_t streams[] = {new_stream(), new_stream()};
    cudaEvent_t baton = new_event();
    take_turns(300, [&](uint32_t turn) {
        OK(cudaStreamWaitEvent(streams[turn % 2], baton));
        fold_burst(word, wanted, turn, streams[turn % 2]);
        OK(cudaEventRecord(baton, streams[turn % 2]));
    });
    OK(cudaEventSynchronize(baton));
    EXPECT_EQ(read_word(word), wanted);
}

CASE(threads_alternate_between_the_legacy_and_blocking_streams)
{
    uint32_t *word = device_words(1), wanted = 0;
    cudaStream_t streams[] = {new_stream(cudaStreamDefault), nullptr, cudaStreamPerThread, nullptr};
    take_turns(300, [&](uint32_t turn) { fold_burst(word, wanted, turn, streams[turn % 4]); });
    EXPECT_EQ(read_word(word), wanted);
}

CASE(threads_mix_copies_fills_and_kernels)
{
    uint32_t *word = device_words(1), wanted = 0;
    cudaStream_t stream = new_stream();
    take_turns(300, [&](uint32_t turn) {
        uint32_t seen;
        OK(cudaMemcpyAsync(&seen, word, sizeof seen, cudaMemcpyDeviceToHost, stream));
        EXPECT_EQ(seen, wanted);
        fold_burst(word, wanted, turn, stream);
        if (turn % 5 == 0)
            OK(cuMemsetD32Async((CUdeviceptr)word, wanted = turn, 1, stream));
        if (turn % 7 == 0)
            OK(cudaMemcpyAsync(word, &(wanted = ~turn), 4, cudaMemcpyHostToDevice, stream));
    });
}

CASE(freeing_waits_for_the_launches_of_other_threads)
{
    uint32_t *result = pinned_words(1);
    for (int round = 0; round < 10; round++) {
        uint32_t *word = device_words(1), wanted = 0;
        cudaStream_t stream = new_stream();
        in_another_thread([&] {
            for (uint32_t turn = 0; turn < 20; turn++)
                fold_burst(word, wanted, turn, stream);
            OK(cudaMemcpyAsync(result, word, sizeof *word, cudaMemcpyDeviceToHost, stream));
        });
        OK(cudaStreamDestroy(stream));
        OK(cudaFree(word));
        EXPECT_EQ(*result, wanted);
    }
}

// The waiting thread is released only by a kernel that another thread launches meanwhile.
static void expect_others_go_on(const std::function<cudaError_t(cudaStream_t, uint32_t *)> &wait)
{
    Gate loads_the_kernels;
    uint32_t *flag = device_words(1), *done = pinned_words(1);
    cudaStream_t held = new_stream(), free = new_stream();
    await_word<<<1, 1, 0, held>>>(flag, 1);
    store_word<<<1, 1, 0, held>>>(done, 1);
    std::thread other([&] {
        let_others_run();
        EXPECT_EQ(cudaStreamQuery(held), cudaErrorNotReady);
        OK(cudaEventRecord(new_event(), free));
        OK(cudaStreamSynchronize(free));
        store_word<<<1, 1, 0, free>>>(flag, 1);
    });
    OK(wait(held, flag));
    EXPECT_EQ(load(done), 1);
    other.join();
}

CASE(a_stream_wait_holds_up_no_other_thread)
{
    expect_others_go_on([](cudaStream_t held, uint32_t *) { return cudaStreamSynchronize(held); });
}

CASE(a_device_wait_holds_up_no_other_thread)
{
    expect_others_go_on([](cudaStream_t, uint32_t *) { return cudaDeviceSynchronize(); });
}

CASE(an_event_wait_holds_up_no_other_thread)
{
    expect_others_go_on([](cudaStream_t held, uint32_t *) {
        cudaEvent_t event = new_event();
        OK(cudaEventRecord(event, held));
        return cudaEventSynchronize(event);
    });
}

CASE(queries_tell_finished_work_from_unfinished)
{
    cudaStream_t stream = new_stream();
    cudaEvent_t event = new_event();
    OK(cudaEventQuery(event));
    for (int round = 0; round < 3; round++) {
        Gate gate;
        gate.hold(stream);
        OK(cudaEventRecord(event, stream));
        in_threads(2, [&](int) {
            EXPECT_EQ(cudaEventQuery(event), cudaErrorNotReady);
            EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
        });
        OK(cudaStreamQuery(nullptr));
        gate.open();
        EXPECT(eventually([&] { return cudaEventQuery(event) == cudaSuccess; }));
        EXPECT(eventually([&] { return cudaStreamQuery(stream) == cudaSuccess; }));
    }
}

CASE(a_launch_runs_with_no_later_call)
{
    uint32_t *word = pinned_words(1);
    cudaStream_t stream = new_stream();
    for (uint32_t round = 1; round <= 6; round++) {
        if (round % 2)
            let_others_run(); // long enough for the worker to go to sleep
        store_word<<<1, 1, 0, stream>>>(word, round);
        EXPECT(eventually([&] { return load(word) == round; }));
    }
}

CASE(stream_memory_operations_wait_and_write)
{
    uint32_t *words = pinned_words(4);
    auto address = (CUdeviceptr)words;
    cudaStream_t stream = new_stream();
    OK(cuStreamWaitValue32(stream, address, 5, CU_STREAM_WAIT_VALUE_GEQ));
    OK(cuStreamWriteValue64(stream, address + 8, 1ULL << 32 | 2, CU_STREAM_WRITE_VALUE_DEFAULT));
    store(words, 4);
    let_others_run();
    EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
    store(words, 6);
    OK(cudaStreamSynchronize(stream));
    EXPECT(words[2] == 2 && words[3] == 1);
}

CASE(events_measure_the_time_between_them)
{
    cudaEvent_t start = new_event(cudaEventDefault), end = new_event(cudaEventDefault);
    float milliseconds;
    Gate gate;
    OK(cudaEventRecord(start));
    pause_microseconds<<<1, 1>>>(5000);
    gate.hold(nullptr);
    OK(cudaEventRecord(end));
    EXPECT_EQ(cudaEventElapsedTime(&milliseconds, start, end), cudaErrorNotReady);
    gate.open();
    OK(cudaEventSynchronize(end));
    OK(cudaEventElapsedTime(&milliseconds, start, end));
    EXPECT(milliseconds >= 4.9);
}

CASE(a_new_event_has_never_been_recorded)
{
    Gate gate;
    cudaStream_t stream = new_stream();
    gate.hold(stream);
    for (int round = 0; round < 100; round++) {
        cudaEvent_t event = new_event();
        OK(cudaEventQuery(event));
        OK(cudaEventRecord(event, stream));
        EXPECT_EQ(cudaEventQuery(event), cudaErrorNotReady);
        OK(cudaEventDestroy(event));
    }
    gate.open();
    OK(cudaStreamSynchronize(stream));
}

CASE(short_lived_threads_keep_their_order)
{
    uint32_t *word = device_words(1), wanted = 0;
    for (uint32_t turn = 0; turn < 100; turn++)
        in_another_thread([&] { fold_burst(word, wanted, turn, nullptr); });
    EXPECT_EQ(read_word(word), wanted);
}

CASE(a_large_upload_holds_up_no_other_thread)
{
    Gate gate;
    cudaStream_t held = new_stream(), free = new_stream();
    uint32_t *first = device_words(MIB), *second = device_words(MIB);
    Bytes sent = noise(4 * MIB, 1), back(sent.size());
    OK(cudaMemcpy(second, sent.data(), sent.size(), cudaMemcpyHostToDevice));
    gate.hold(held);
    std::thread other([&] {
        let_others_run();
        OK(cudaMemcpyAsync(back.data(), second, back.size(), cudaMemcpyDeviceToHost, free));
        gate.open();
    });
    OK(cudaMemcpyAsync(first, sent.data(), sent.size(), cudaMemcpyHostToDevice, held));
    other.join();
    OK(cudaStreamSynchronize(held));
    EXPECT(back == sent && download(first, sent.size()) == sent);
}

CASE(a_crowd_of_threads_waits_at_once)
{
    const uint32_t crowd = 64;
    Gate gate;
    cudaEvent_t opened = new_event();
    uint32_t *words = device_words(crowd), arrived = 0;
    std::vector<cudaStream_t> streams(crowd); // making so many may wait for a running kernel
    for (cudaStream_t &stream : streams)
        stream = new_stream();
    gate.hold(nullptr);
    OK(cudaEventRecord(opened));
    in_threads(crowd, [&](int id) {
        cudaStream_t stream = streams[id];
        OK(cudaStreamWaitEvent(stream, opened));
        store_word<<<1, 1, 0, stream>>>(words + id, id);
        if (__atomic_add_fetch(&arrived, 1, __ATOMIC_SEQ_CST) == crowd)
            gate.open();
        OK(cudaStreamSynchronize(stream));
    });
    for (uint32_t id = 0; id < crowd; id++)
        EXPECT_EQ(read_word(words + id), id);
}
