// Fork, exit and signals, and memory and events shared between processes.
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/time.h>

#include "cases.h"

static void use_the_device(uint32_t value)
{
    uint32_t *word = device_words(1);
    fold_word<<<1, 1>>>(word, value);
    fold_word<<<1, 1>>>(word, value);
    EXPECT_EQ(read_word(word), folded(value, value));
}

// One end for a parent, the other for its child.
struct Channel {
    int ends[2];

    Channel()
    {
        OK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    }

    template <class Message> void send(int end, Message message)
    {
        EXPECT_EQ(write(ends[end], &message, sizeof message), sizeof message);
    }

    template <class Message> Message receive(int end)
    {
        Message message;
        EXPECT_EQ(read(ends[end], &message, sizeof message), sizeof message);
        return message;
    }

    // Each keeps only its own end, so that neither waits for a peer that has failed.
    pid_t start_child(const std::function<void()> &work)
    {
        pid_t child = in_child([&] {
            close(ends[0]);
            work();
        });
        close(ends[1]);
        return child;
    }
};

constexpr int PARENT = 0, CHILD = 1;

CASE(children_forked_before_init_each_get_the_device)
{
    int version;
    OK(cuDriverGetVersion(&version));
    std::vector<pid_t> children;
    for (uint32_t id = 1; id <= 3; id++)
        children.push_back(in_child([&] { use_the_device(id); }));
    use_the_device(9);
    for (pid_t child : children)
        expect_success_of(child);
}

CASE(a_child_forked_after_init_cannot_disturb_its_parent)
{
    uint32_t *word = device_words(1);
    fold_word<<<1, 1>>>(word, 1);
    fold_word<<<1, 1>>>(word, 2);
    expect_success_of(in_child([&] {
        CUdeviceptr memory;
        EXPECT_EQ(cuMemAlloc(&memory, 64), CUDA_ERROR_NOT_INITIALIZED);
        EXPECT_EQ(cuMemsetD32Async((CUdeviceptr)word, 0, 1, nullptr), CUDA_ERROR_NOT_INITIALIZED);
    }));
    fold_word<<<1, 1>>>(word, 3);
    EXPECT_EQ(read_word(word), folded(folded(1, 2), 3));
}

CASE(exit_handlers_of_threads_and_of_the_program_can_use_the_device)
{
    static pthread_key_t key;
    use_the_device(1);
    OK(pthread_key_create(&key, [](void *word) { fold_word<<<1, 1>>>((uint32_t *)word, 2); }));
    static uint32_t *word = device_words(1);
    in_another_thread([] {
        OK(pthread_setspecific(key, word));
        fold_word<<<1, 1>>>(word, 1);
    });
    atexit([] {
        EXPECT_EQ(read_word(word), folded(1, 2));
        OK(cudaFree(word));
    });
}

CASE(a_program_may_exit_with_work_queued)
{
    uint32_t *word = device_words(1);
    for (uint32_t i = 0; i < 2000; i++)
        fold_word<<<1, 1>>>(word, i);
    OK(cudaGetLastError());
}

// As a sampling profiler would. Without SA_RESTART, each one cuts a system call short.
CASE(signals_interrupt_no_call)
{
    static volatile sig_atomic_t interrupted;
    struct sigaction action = {};
    action.sa_handler = [](int) { interrupted = true; };
    itimerval often = {{0, 300}, {0, 300}}, never = {};
    OK(sigaction(SIGALRM, &action, nullptr));
    OK(setitimer(ITIMER_REAL, &often, nullptr));
    for (uint32_t round = 0; round < 5; round++) {
        pause_microseconds<<<1, 1>>>(2000);
        use_the_device(round);
        EXPECT(download(device_words(MIB), 4 * MIB) == Bytes(4 * MIB));
        OK(cudaFreeHost(pinned_words(MIB)));
    }
    OK(setitimer(ITIMER_REAL, &never, nullptr));
    EXPECT(interrupted);
}

CASE(a_fault_harms_only_its_own_process)
{
    Channel channel;
    pid_t child = channel.start_child([&] {
        channel.receive<char>(CHILD);
        store_word<<<1, 1>>>(nullptr, 1);
        EXPECT_EQ(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
    });
    uint32_t *word = device_words(1);
    fold_word<<<1, 1>>>(word, 1);
    channel.send(PARENT, 'g');
    expect_success_of(child);
    fold_word<<<1, 1>>>(word, 2);
    EXPECT_EQ(read_word(word), folded(1, 2));
}

static uint32_t *open_memory(cudaIpcMemHandle_t handle)
{
    void *words;
    OK(cudaIpcOpenMemHandle(&words, handle, cudaIpcMemLazyEnablePeerAccess));
    return (uint32_t *)words;
}

CASE(shared_memory_stays_open_until_the_last_close)
{
    Channel channel;
    pid_t child = channel.start_child([&] {
        auto handle = channel.receive<cudaIpcMemHandle_t>(CHILD);
        uint32_t *words = open_memory(handle);
        in_threads(4, [&](int) { EXPECT(open_memory(handle) == words); });
        for (int i = 0; i < 4; i++)
            OK(cudaIpcCloseMemHandle(words));
        OK(cuMemsetD32Async((CUdeviceptr)(words + 1), 7, 1, nullptr));
        fold_word<<<1, 1>>>(words, 2);
        OK(cudaDeviceSynchronize());
        OK(cudaIpcCloseMemHandle(words));
        EXPECT_EQ(cuIpcCloseMemHandle((CUdeviceptr)words), CUDA_ERROR_INVALID_VALUE);
    });
    uint32_t *words = device_words(MIB);
    cudaIpcMemHandle_t handle;
    store_word<<<1, 1>>>(words, 1);
    OK(cudaDeviceSynchronize());
    OK(cudaIpcGetMemHandle(&handle, words));
    channel.send(PARENT, handle);
    expect_success_of(child);
    EXPECT(read_word(words) == folded(1, 2) && read_word(words + 1) == 7);
}

// A record counts once its call returns, though only a socket tells the other process.
CASE(shared_events_order_two_processes)
{
    struct Handles {
        cudaIpcMemHandle_t memory;
        cudaIpcEventHandle_t events[2];
    };
    const uint32_t rounds = 10, burst = 50;
    Channel channel;
    cudaEvent_t events[2] = {};
    auto take_turn = [&](int side, uint32_t *word) {
        OK(cudaStreamWaitEvent(nullptr, events[!side]));
        for (uint32_t i = 0; i < burst; i++)
            fold_word<<<1, 1>>>(word, side + 1);
        OK(cudaEventRecord(events[side]));
        channel.send(side, 't');
        channel.receive<char>(side);
    };
    pid_t child = channel.start_child([&] {
        auto handles = channel.receive<Handles>(CHILD);
        uint32_t *word = open_memory(handles.memory);
        for (int side : {PARENT, CHILD})
            OK(cudaIpcOpenEventHandle(&events[side], handles.events[side]));
        channel.receive<char>(CHILD);
        for (uint32_t round = 0; round < rounds; round++)
            take_turn(CHILD, word);
    });
    Handles handles;
    uint32_t *word = device_words(MIB), wanted = 0;
    OK(cudaIpcGetMemHandle(&handles.memory, word));
    for (int side : {PARENT, CHILD}) {
        events[side] = new_event(cudaEventInterprocess | cudaEventDisableTiming);
        OK(cudaIpcGetEventHandle(&handles.events[side], events[side]));
    }
    channel.send(PARENT, handles);
    for (uint32_t round = 0; round < rounds; round++) {
        take_turn(PARENT, word);
        for (uint32_t i = 0; i < 2 * burst; i++)
            wanted = folded(wanted, i / burst + 1);
    }
    OK(cudaEventSynchronize(events[CHILD]));
    EXPECT_EQ(read_word(word), wanted);
    channel.send(PARENT, 'q');
    expect_success_of(child);
}
