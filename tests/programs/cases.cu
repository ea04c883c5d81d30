#include <sys/wait.h>
#include <time.h>

#include <map>
#include <string>
#include <thread>

#include "../random.h"
#include "cases.h"

constexpr int SKIPPED = 77;
constexpr int PATIENCE_S = 30;

static std::map<std::string, void (*)()> &registry()
{
    static std::map<std::string, void (*)()> cases;
    return cases;
}

Registration::Registration(const char *name, void (*run)())
{
    EXPECT(registry().emplace(name, run).second);
}

void expect_equal(long long got, long long wanted, const char *what, const char *file, int line)
{
    if (got == wanted)
        return;
    fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", basename(file), line, what, got, wanted);
    _exit(1);
}

void skip(const char *reason)
{
    puts(reason);
    exit(SKIPPED);
}

Bytes noise(size_t size, uint32_t seed)
{
    Bytes bytes(size);
    struct random dice = {seed};
    random_fill(&dice, bytes.data(), size);
    return bytes;
}

uint32_t *device_words(size_t count)
{
    uint32_t *words;
    OK(cudaMalloc(&words, count * sizeof *words));
    OK(cudaMemset(words, 0, count * sizeof *words));
    OK(cudaStreamSynchronize(nullptr));
    return words;
}

uint32_t *pinned_words(size_t count)
{
    uint32_t *words;
    OK(cudaMallocHost(&words, count * sizeof *words));
    memset(words, 0, count * sizeof *words);
    return words;
}

uint32_t *managed_words(size_t count)
{
    uint32_t *words;
    OK(cudaMallocManaged(&words, count * sizeof *words));
    memset(words, 0, count * sizeof *words);
    return words;
}

uint32_t *map_words(size_t size, int flags, int file)
{
    void *pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file, 0);
    EXPECT(pages != MAP_FAILED);
    return (uint32_t *)pages;
}

uint32_t *registered_words(size_t count, unsigned flags)
{
    uint32_t *words = map_words(count * sizeof *words);
    OK(cudaHostRegister(words, count * sizeof *words, flags));
    return words;
}

uint32_t *on_device(uint32_t *registered)
{
    uint32_t *alias;
    OK(cudaHostGetDevicePointer(&alias, registered, 0));
    return alias;
}

uint32_t read_word(const uint32_t *device)
{
    uint32_t word;
    OK(cudaMemcpy(&word, device, sizeof word, cudaMemcpyDeviceToHost));
    return word;
}

Bytes download(const void *device, size_t size)
{
    Bytes bytes(size);
    OK(cudaMemcpy(bytes.data(), device, size, cudaMemcpyDeviceToHost));
    return bytes;
}

cudaStream_t new_stream(unsigned flags)
{
    cudaStream_t stream;
    OK(cudaStreamCreateWithFlags(&stream, flags));
    return stream;
}

cudaEvent_t new_event(unsigned flags)
{
    cudaEvent_t event;
    OK(cudaEventCreateWithFlags(&event, flags));
    return event;
}

void add_to_words(uint32_t *words, size_t count, uint32_t amount, cudaStream_t stream)
{
    add_to_each<<<(count + 255) / 256, 256, 0, stream>>>(words, count, amount);
    OK(cudaGetLastError());
}

// A GPU loads each kernel at its first use, and may wait for the held stream to do so.
Gate::Gate() : word(pinned_words(1))
{
    cudaFuncAttributes attributes;
    for (auto kernel : {fold_word, store_word, await_word})
        OK(cudaFuncGetAttributes(&attributes, kernel));
    OK(cudaFuncGetAttributes(&attributes, add_to_each));
}

void Gate::hold(cudaStream_t stream) const
{
    await_word<<<1, 1, 0, stream>>>(word, 1);
    OK(cudaGetLastError());
}

void Gate::open() const
{
    store(word, 1);
}

bool eventually(const std::function<bool()> &condition)
{
    for (time_t end = time(nullptr) + PATIENCE_S; time(nullptr) < end; usleep(100))
        if (condition())
            return true;
    return false;
}

void let_others_run()
{
    usleep(20000);
}

void in_threads(int count, const std::function<void(int)> &work)
{
    std::vector<std::thread> threads;
    for (int id = 0; id < count; id++)
        threads.emplace_back(work, id);
    for (auto &thread : threads)
        thread.join();
}

void in_another_thread(const std::function<void()> &work)
{
    std::thread(work).join();
}

pid_t in_child(const std::function<void()> &work)
{
    pid_t child = fork();
    EXPECT(child >= 0);
    if (child)
        return child;
    work();
    _exit(0);
}

void expect_success_of(pid_t child)
{
    int status;
    EXPECT_EQ(waitpid(child, &status, 0), child);
    EXPECT_EQ(status, 0);
}

int main(int argc, char **argv)
{
    if (argc != 2 || !registry().count(argv[1])) {
        fprintf(stderr, "usage: %s CASE\n", argv[0]);
        return 2;
    }
    setvbuf(stdout, nullptr, _IOLBF, 0);
    registry()[argv[1]]();
}
