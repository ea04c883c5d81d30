// Built with --default-stream per-thread, so a null stream here is the calling thread's own.
#include "cases.h"

static unsigned long long id_of(cudaStream_t stream)
{
    unsigned long long id;
    OK(cudaStreamGetId(stream, &id));
    return id;
}

CASE(threads_have_their_own_default_streams)
{
    unsigned long long own = id_of(nullptr);
    EXPECT(own == id_of(cudaStreamPerThread) && own != id_of(cudaStreamLegacy));
    uint32_t *words = device_words(2), seen = 0;
    Gate gate;
    gate.hold(cudaStreamPerThread);
    OK(cudaMemsetAsync(words, 1, sizeof *words));
    in_another_thread([&] {
        EXPECT(id_of(nullptr) != own);
        uint32_t *word = words + 1, value = 7;
        void *arguments[] = {&word, &value};
        OK(cudaLaunchKernel((void *)store_word, 1, 1, arguments, 0, nullptr));
        OK(cudaMemcpy(&seen, words + 1, sizeof seen, cudaMemcpyDeviceToHost));
        OK(cudaStreamQuery(nullptr));
    });
    EXPECT_EQ(seen, 7);
    EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
    gate.open();
    EXPECT_EQ(read_word(words), 0x01010101);
}

CASE(new_threads_do_not_inherit_a_default_stream)
{
    Gate gate;
    in_another_thread([&] { gate.hold(cudaStreamPerThread); });
    in_another_thread([] { OK(cudaStreamQuery(nullptr)); });
    gate.open();
    OK(cudaDeviceSynchronize());
}

// A thread's calls may come after a pause, while others are busy.
CASE(threads_keep_their_stream_and_capture_over_pauses)
{
    uint32_t *words = device_words(2), done = 0;
    cudaStream_t busy = new_stream(), captured = new_stream(), idle = new_stream();
    in_threads(4, [&](int role) {
        unsigned long long own = role == 1 ? id_of(nullptr) : 0;
        while (role == 0 && load(&done) < 3) {
            add_to_words(words, 1, 1, busy);
            usleep(200);
        }
        for (int turn = 0; role && turn < 20; turn++) {
            cudaGraph_t graph;
            if (role == 2)
                OK(cudaStreamBeginCapture(captured, cudaStreamCaptureModeThreadLocal));
            usleep(3000);
            if (role == 1) {
                OK(cudaMemsetAsync(words + 1, 0, sizeof *words));
                EXPECT(id_of(nullptr) == own);
            } else if (role == 2) {
                OK(cudaStreamEndCapture(captured, &graph));
                OK(cudaGraphDestroy(graph));
            } else {
                OK(cudaStreamSynchronize(idle));
            }
        }
        __atomic_fetch_add(&done, role != 0, __ATOMIC_SEQ_CST);
    });
}
