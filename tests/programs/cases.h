// A case is a function that runs in a process of its own: `cases NAME`. Each one states what
// NVIDIA's driver does, so it should pass on a GPU, on the simulator, and through culvert on both.
#pragma once
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <functional>
#include <vector>

#include "kernels.cuh"

struct Registration {
    Registration(const char *name, void (*run)());
};

// test_programs.py finds these by their text, and runs each one in every mode.
#define CASE(name)                                                                                 \
    static void name();                                                                            \
    static Registration name##_registration(#name, name);                                          \
    static void name()

// The same, for a process that a test or another case starts and directs.
#define ACTOR(name) CASE(name)

#define EXPECT_EQ(got, wanted)                                                                     \
    expect_equal((long long)(got), (long long)(wanted), #got, __FILE__, __LINE__)
#define EXPECT(...) expect_equal(!!(__VA_ARGS__), true, #__VA_ARGS__, __FILE__, __LINE__)
#define OK(...) expect_equal((__VA_ARGS__), 0, #__VA_ARGS__, __FILE__, __LINE__)

// For a function that the simulator lacks, and so cannot be linked with.
#define UNLINKED(function) ((decltype(&function))dlsym(RTLD_DEFAULT, #function))

void expect_equal(long long got, long long wanted, const char *what, const char *file, int line);
[[noreturn]] void skip(const char *reason);

constexpr size_t KIB = 1 << 10;
constexpr size_t MIB = 1 << 20;
constexpr size_t GIB = 1 << 30;
constexpr size_t PAGE = 4 * KIB;

using Bytes = std::vector<uint8_t>;

// Bytes that differ by seed and do not repeat within any size that a staging buffer may have.
Bytes noise(size_t size, uint32_t seed);

uint32_t *device_words(size_t count);  // zeroed
uint32_t *pinned_words(size_t count);  // zeroed
uint32_t *managed_words(size_t count); // zeroed
uint32_t *map_words(size_t size, int flags = MAP_PRIVATE | MAP_ANONYMOUS, int file = -1);
uint32_t *registered_words(size_t count, unsigned flags = cudaHostRegisterMapped);
uint32_t *on_device(uint32_t *registered);
uint32_t *address_of_managed_total();
uint32_t read_word(const uint32_t *device);
Bytes download(const void *device, size_t size);
cudaStream_t new_stream(unsigned flags = cudaStreamNonBlocking);
cudaEvent_t new_event(unsigned flags = cudaEventDisableTiming);

void add_to_words(uint32_t *words, size_t count, uint32_t amount, cudaStream_t stream = nullptr);

// What fold_word computes.
inline uint32_t folded(uint32_t word, uint32_t value)
{
    return word * 31 + value;
}

// For words that a kernel or a callback uses at the same time.
inline uint32_t load(const uint32_t *word)
{
    return __atomic_load_n(word, __ATOMIC_SEQ_CST);
}

inline void store(uint32_t *word, uint32_t value)
{
    __atomic_store_n(word, value, __ATOMIC_SEQ_CST);
}

// Holds streams back until the host opens it, with no further call to the driver.
class Gate
{
  public:
    Gate();
    void hold(cudaStream_t stream) const;
    void open() const;

  private:
    uint32_t *word;
};

// Polls, and returns false only after so long that the condition will never come true.
bool eventually(const std::function<bool()> &condition);

// Lets another thread get into a call that blocks. A case passes however short this turns out.
void let_others_run();

void in_threads(int count, const std::function<void(int)> &work);
void in_another_thread(const std::function<void()> &work);

// Returns the child's process id. It exits with 0 if the work returns.
pid_t in_child(const std::function<void()> &work);
void expect_success_of(pid_t child);
