#include <stdio.h>

#include "kernels.cuh"

constexpr uint64_t LONGEST_WAIT_NS = 20'000'000'000; // so that a failing test frees the GPU

static __device__ bool is_first_thread()
{
    return !(blockIdx.x | blockIdx.y | blockIdx.z | threadIdx.x | threadIdx.y | threadIdx.z);
}

static __device__ uint64_t nanoseconds()
{
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

__global__ void do_nothing()
{
}

__global__ void add_to_each(uint32_t *words, uint32_t count, uint32_t amount)
{
    uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count)
        words[i] += amount;
}

__global__ void fold_word(uint32_t *word, uint32_t value)
{
    if (is_first_thread())
        *word = *word * 31 + value;
}

__global__ void __launch_bounds__(64) fold_in_narrow_block(uint32_t *word, uint32_t value)
{
    if (is_first_thread())
        *word = *word * 31 + value;
}

__global__ void store_word(uint32_t *word, uint32_t value)
{
    *word = value;
}

__global__ void await_word(uint32_t *word, uint32_t value)
{
    uint64_t end = nanoseconds() + LONGEST_WAIT_NS;
    while (*(volatile uint32_t *)word != value)
        if (nanoseconds() > end)
            __trap();
}

__global__ void store_through_link(uint32_t **link, uint32_t value)
{
    **link = value;
}

__global__ void store_shape(Shape *shape)
{
    uint32_t shared_bytes;
    asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(shared_bytes));
    *shape = {
        {gridDim.x, gridDim.y, gridDim.z}, {blockDim.x, blockDim.y, blockDim.z}, shared_bytes};
}

__global__ void pause_microseconds(uint32_t duration)
{
    for (uint64_t end = nanoseconds() + duration * 1000ULL; nanoseconds() < end;)
        ;
}

__global__ void work_and_count(uint32_t *word, uint32_t microseconds)
{
    for (uint64_t end = nanoseconds() + microseconds * 1000ULL; nanoseconds() < end;)
        ;
    atomicAdd_system(word, 1);
}

__global__ void say_number(uint32_t number)
{
    if (is_first_thread())
        printf("the device says %u\n", number);
}

__global__ void sum_mixed(int8_t tiny, Record record, int16_t small, int64_t large)
{
    *record.sum = tiny + (int64_t)record.real + record.shorts[2] + small + large;
}

__global__ void sum_table(uint32_t *sum, Table table)
{
    uint32_t total = 0;
    for (uint32_t entry : table.entries)
        total += entry;
    *sum = total;
}
