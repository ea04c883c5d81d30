// What every fuzzer has: libFuzzer's entry, a way to cut up its input, and seeds.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

struct input {
    const uint8_t *bytes;
    size_t size;
};

// Each fuzzer defines these three.
void fuzz_prepare(void);
void fuzz_write_seeds(void);
void fuzz_try(struct input input);

// Zeros stand in for what is past the end.
void input_take(struct input *input, void *value, size_t size);
uint8_t input_byte(struct input *input);

// Up to `size` bytes, in an allocation of just their size, so that a read past them is caught.
struct input input_copy(struct input *input, size_t size);

// The rest as a string, for free().
char *input_text(struct input input);

// A seed is all that was added since the last one ended.
void seed_add(const void *bytes, size_t size);
void seed_add_byte(uint8_t byte);
void seed_end(void);
void seed_text(uint8_t first, const char *text); // a whole one

_Noreturn void fuzz_fail(const char *condition, const char *file, int line);
#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(#condition, __FILE__, __LINE__))
