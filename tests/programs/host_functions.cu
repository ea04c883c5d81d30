// Host functions and stream callbacks run in the program, in their place in the stream.
#include "cases.h"

CASE(a_host_function_runs_between_its_neighbours)
{
    uint32_t *word = pinned_words(1), wanted = 0;
    cudaStream_t stream = new_stream();
    auto fold_on_host = [](void *word) {
        store((uint32_t *)word, folded(load((uint32_t *)word), 1));
    };
    for (uint32_t round = 0; round < 100; round++) {
        fold_word<<<1, 1, 0, stream>>>(word, round);
        OK(cudaLaunchHostFunc(stream, fold_on_host, word));
        wanted = folded(folded(wanted, round), 1);
    }
    OK(cudaStreamSynchronize(stream));
    EXPECT_EQ(load(word), wanted);
}

CASE(a_host_function_runs_with_no_later_call)
{
    uint32_t ran = 0;
    OK(cudaLaunchHostFunc(
        new_stream(), [](void *ran) { store((uint32_t *)ran, 1); }, &ran));
    EXPECT(eventually([&] { return load(&ran) == 1; }));
}

CASE(a_blocked_host_function_holds_only_its_stream)
{
    uint32_t *word = device_words(1), released = 0;
    cudaStream_t held = new_stream(), free = new_stream();
    auto block = [](void *released) {
        EXPECT(eventually([&] { return load((uint32_t *)released); }));
    };
    fold_word<<<1, 1, 0, held>>>(word, 0);
    OK(cudaLaunchHostFunc(held, block, &released));
    fold_word<<<1, 1, 0, held>>>(word, 2);
    let_others_run();
    fold_word<<<1, 1, 0, free>>>(word, 1);
    OK(cudaStreamSynchronize(free));
    EXPECT_EQ(cudaStreamQuery(held), cudaErrorNotReady);
    store(&released, 1);
    OK(cudaStreamSynchronize(held));
    EXPECT_EQ(read_word(word), folded(1, 2));
}

struct Report {
    cudaStream_t stream;
    cudaError_t status;
    uint32_t made;
};

static void take_report(cudaStream_t stream, cudaError_t status, void *argument)
{
    auto *report = (Report *)argument;
    report->stream = stream;
    report->status = status;
    store(&report->made, 1);
}

CASE(a_callback_is_told_its_stream)
{
    for (cudaStream_t stream : {new_stream(), cudaStream_t()}) {
        Report report = {};
        OK(cudaStreamAddCallback(stream, take_report, &report, 0));
        OK(cudaStreamSynchronize(stream));
        EXPECT(load(&report.made) && report.stream == stream && report.status == cudaSuccess);
    }
}

CASE(a_callback_is_told_of_a_fault)
{
    Report report = {};
    Gate gate;
    cudaStream_t stream = new_stream();
    gate.hold(stream);
    store_word<<<1, 1, 0, stream>>>(nullptr, 1);
    OK(cudaStreamAddCallback(stream, take_report, &report, 0));
    EXPECT_EQ(cudaStreamQuery(stream), cudaErrorNotReady);
    gate.open();
    EXPECT_EQ(cudaStreamSynchronize(stream), cudaErrorIllegalAddress);
    EXPECT(eventually([&] { return load(&report.made); }));
    EXPECT_EQ(report.status, cudaErrorIllegalAddress);
}

CASE(host_functions_of_many_threads_all_run)
{
    in_threads(4, [](int) {
        uint32_t count = 0;
        cudaStream_t stream = new_stream();
        auto raise = [](void *count) {
            __atomic_add_fetch((uint32_t *)count, 1, __ATOMIC_SEQ_CST);
        };
        for (int i = 0; i < 100; i++)
            OK(cudaLaunchHostFunc(stream, raise, &count));
        OK(cudaStreamSynchronize(stream));
        EXPECT_EQ(load(&count), 100);
    });
}
