// The tests' kernels. Each has a twin of the same name in sim/twins.c.
#pragma once
#include <stdint.h>

struct alignas(16) Record {
    double real;
    int64_t *sum;
    int16_t shorts[3];
};

struct Table {
    uint32_t entries[4000];
};

struct Shape {
    uint32_t grid[3];
    uint32_t block[3];
    uint32_t shared_bytes;
};

extern "C" {
__global__ void do_nothing();
__global__ void add_to_each(uint32_t *words, uint32_t count, uint32_t amount);

// Whatever the launch's shape, these do their work once.
__global__ void fold_word(uint32_t *word, uint32_t value);
__global__ void __launch_bounds__(64) fold_in_narrow_block(uint32_t *word, uint32_t value);
__global__ void store_word(uint32_t *word, uint32_t value);
__global__ void await_word(uint32_t *word, uint32_t value);
__global__ void store_through_link(uint32_t **link, uint32_t value);
__global__ void store_shape(Shape *shape);
__global__ void pause_microseconds(uint32_t duration);
__global__ void work_and_count(uint32_t *word, uint32_t microseconds);
__global__ void say_number(uint32_t number);
__global__ void sum_mixed(int8_t tiny, Record record, int16_t small, int64_t large);
__global__ void sum_table(uint32_t *sum, Table table);
}
