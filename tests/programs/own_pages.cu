// Registered memory stays the program's own, wherever it lies and whatever the program does to it.
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <thread>

#include "cases.h"

// A kernel adds to what the program wrote, and the sum is still there after the registration.
static void expect_to_be_usable(uint32_t *words, size_t count)
{
    std::fill_n(words, count, 1);
    OK(cudaHostRegister(words, count * sizeof *words, cudaHostRegisterMapped));
    words[count - 1] = 2;
    add_to_words(on_device(words), count, 10);
    OK(cudaDeviceSynchronize());
    EXPECT(words[0] == 11 && words[count - 1] == 12);
    expect_success_of(in_child([&] { EXPECT_EQ(words[0]++, 11); }));
    OK(cudaHostUnregister(words));
    EXPECT(words[0] == 11 && words[count - 1] == 12);
}

CASE(memory_on_a_stack_can_be_registered)
{
    auto use_the_stack = [] {
        uint32_t few[8], many[5000];
        expect_to_be_usable(few, std::size(few));
        expect_to_be_usable(many, std::size(many));
    };
    use_the_stack();
    in_another_thread(use_the_stack);
}

CASE(static_and_heap_memory_can_be_registered)
{
    static uint32_t initialised[3000] = {1}, zeroed[3000];
    std::vector<uint32_t> small(10), large(MIB);
    expect_to_be_usable(initialised, std::size(initialised));
    expect_to_be_usable(zeroed, std::size(zeroed));
    expect_to_be_usable(small.data(), small.size());
    expect_to_be_usable(large.data(), large.size());
}

CASE(a_registered_private_mapping_leaves_its_file_alone)
{
    uint32_t stored;
    int file = memfd_create("private", 0);
    EXPECT(file >= 0 && ftruncate(file, 2 * PAGE) == 0);
    expect_to_be_usable(map_words(2 * PAGE, MAP_PRIVATE, file), 2 * KIB);
    EXPECT(pread(file, &stored, sizeof stored, 0) == sizeof stored && stored == 0);
}

CASE(registered_shared_memory_stays_shared_with_a_child)
{
    uint32_t *word = map_words(PAGE, MAP_SHARED | MAP_ANONYMOUS);
    OK(cudaHostRegister(word, PAGE, cudaHostRegisterMapped));
    expect_success_of(in_child([&] { *word = 5; }));
    fold_word<<<1, 1>>>(on_device(word), 1);
    OK(cudaDeviceSynchronize());
    OK(cudaHostUnregister(word));
    expect_success_of(in_child([&] { EXPECT_EQ((*word)++, folded(5, 1)); }));
    EXPECT_EQ(*word, folded(5, 1) + 1);
}

// Whether the kernel may write there.
static bool is_writable(uint32_t *word)
{
    int zeros = open("/dev/zero", O_RDONLY);
    bool written = read(zeros, word, sizeof *word) == sizeof *word;
    close(zeros);
    return written;
}

CASE(registered_memory_keeps_its_protection)
{
    uint32_t *words = map_words(2 * PAGE), *device = device_words(1);
    *words = 42;
    EXPECT_EQ(mprotect(words, 2 * PAGE, PROT_READ), 0);
    OK(cudaHostRegister(words, 2 * PAGE, cudaHostRegisterReadOnly));
    EXPECT(!is_writable(words));
    OK(cudaMemcpyAsync(device, words, sizeof *words, cudaMemcpyHostToDevice));
    EXPECT_EQ(read_word(device), 42);
    EXPECT_EQ(mprotect(words, PAGE, PROT_NONE), 0);
    EXPECT_EQ(mprotect(words + KIB, PAGE, PROT_READ | PROT_WRITE), 0);
    EXPECT(is_writable(words + KIB));
    expect_success_of(in_child([&] { EXPECT(!is_writable(words) && is_writable(words + KIB)); }));
    OK(cudaHostUnregister(words));
    EXPECT(!is_writable(words) && is_writable(words + KIB));
    EXPECT_EQ(mprotect(words, PAGE, PROT_READ), 0);
    EXPECT_EQ(*words, 42);
}

CASE(memory_that_was_unregistered_is_ordinary_again)
{
    uint32_t *words = registered_words(2 * KIB);
    *words = 42;
    OK(cudaHostUnregister(words));
    EXPECT_EQ(madvise(words, 2 * PAGE, MADV_DONTNEED), 0);
    EXPECT_EQ(*words, 0);
}

CASE(unregistering_leaves_alone_what_has_taken_the_memorys_place)
{
    uint32_t *words = registered_words(3 * KIB);
    words[2 * KIB] = 42;
    EXPECT_EQ(munmap(words, PAGE), 0);
    EXPECT(mmap(words + KIB, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED,
                -1, 0) != MAP_FAILED);
    OK(cudaHostUnregister(words));
    EXPECT(msync(words, PAGE, MS_ASYNC) != 0);
    expect_success_of(in_child([&] { words[KIB] = 7; }));
    EXPECT(words[KIB] == 7 && words[2 * KIB] == 42);
}

CASE(registered_memory_may_be_moved_and_grown)
{
    uint32_t *words = registered_words(KIB), *room = map_words(MIB);
    *words = 42;
    EXPECT(mremap(words, PAGE, MIB, MREMAP_MAYMOVE | MREMAP_FIXED, room) == room);
    room[MIB / sizeof *room - 1]++;
    OK(cudaHostUnregister(words));
    expect_success_of(in_child([&] { ++*room; }));
    EXPECT(*room == 42 && room[MIB / sizeof *room - 1] == 1);
}

// Runs the work while another thread counts in each of the words.
static void expect_no_lost_count(std::vector<uint32_t *> words, const std::function<void()> &work)
{
    uint32_t stop = 0, counted = 0;
    std::thread counter([&] {
        for (; !load(&stop); counted++)
            for (uint32_t *word : words)
                store(word, load(word) + 1);
    });
    work();
    store(&stop, 1);
    counter.join();
    for (uint32_t *word : words)
        EXPECT_EQ(*word, counted);
}

CASE(threads_may_write_to_memory_while_it_is_registered_and_unregistered)
{
    const size_t count = 2 * MIB;
    uint32_t *words = map_words((count + 2) * sizeof *words);
    expect_no_lost_count({words, words + 1, words + count / 2, words + count + 1}, [&] {
        for (int round = 0; round < 10; round++) {
            OK(cudaHostRegister(words + 1, count * sizeof *words, cudaHostRegisterDefault));
            OK(cudaHostUnregister(words + 1));
        }
    });
}

CASE(a_child_has_one_moments_copy_of_the_neighbours_of_registered_memory)
{
    uint32_t *page = map_words(PAGE), *elsewhere = map_words(PAGE), *words = page + 100;
    OK(cudaHostRegister(words, 100 * sizeof *words, cudaHostRegisterMapped));
    expect_no_lost_count({page, elsewhere}, [&] {
        for (uint32_t round = 0; round < 10; round++) {
            add_to_words(on_device(words), 100, 1);
            expect_success_of(in_child([&] {
                EXPECT(*page - *elsewhere <= 1);
                *page = *words = 1000;
            }));
        }
    });
    OK(cudaDeviceSynchronize());
    EXPECT(words[0] == 10 && words[99] == 10);
}

CASE(a_child_does_not_see_what_its_parent_writes_to_registered_memory)
{
    uint32_t *words = registered_words(MIB), *told = map_words(PAGE, MAP_SHARED | MAP_ANONYMOUS);
    std::fill_n(words, MIB, 1);
    pid_t child = in_child([&] {
        EXPECT(eventually([&] { return load(told); }));
        EXPECT_EQ(std::count(words, words + MIB, 1), MIB);
    });
    words[MIB - 5000] = 2;
    store(told, 1);
    expect_success_of(child);
}

CASE(the_programs_fault_handler_outlasts_registrations)
{
    static sigjmp_buf recovery;
    static volatile int faults;
    volatile uint32_t *forbidden = map_words(PAGE);
    EXPECT_EQ(mprotect((void *)forbidden, PAGE, PROT_READ), 0);
    signal(SIGSEGV, [](int) { siglongjmp(recovery, 1); });
    for (int round = 0; round < 3; round++) {
        OK(cudaHostUnregister(registered_words(1)));
        if (!sigsetjmp(recovery, true))
            *forbidden = 1;
        else
            faults = faults + 1;
    }
    EXPECT_EQ(faults, 3);
}

CASE(memory_can_be_registered_under_a_file_size_limit)
{
    const rlimit limit = {1024 * GIB, 1024 * GIB};
    EXPECT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    expect_to_be_usable(map_words(PAGE), KIB);
}

CASE(a_thousand_ranges_can_be_registered)
{
    const size_t count = 1000, stride = 2 * KIB;
    uint32_t *words = map_words(count * stride * sizeof *words);
    for (size_t i = 0; i < count; i++)
        OK(cudaHostRegister(words + i * stride, PAGE, cudaHostRegisterDefault));
    store_word<<<1, 1>>>(on_device(words + (count - 1) * stride), 42);
    for (size_t i = 0; i < count; i++)
        OK(cudaHostUnregister(words + i * stride));
    EXPECT_EQ(words[(count - 1) * stride], 42);
}
