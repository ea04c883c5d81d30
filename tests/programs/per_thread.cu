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
