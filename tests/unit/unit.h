// Tests of the libraries. Each runs in a process of its own: `unit-tests NAME SEED`.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "../random.h"

void test_register(const char *name, void (*run)(void));

// test_unit.py finds these by their text. A property also runs with several seeds.
#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void)                                 \
    {                                                                                              \
        test_register(#name, name);                                                                \
    }                                                                                              \
    static void name(void)
#define PROPERTY(name) TEST(name)

_Noreturn void test_fail(const char *file, int line, const char *what);

#define EXPECT(condition) ((condition) ? (void)0 : test_fail(__FILE__, __LINE__, #condition))

// Seeded from the command line, for the main thread.
extern struct random dice;

// Redirects standard error until capture_end, which returns what was written to it.
void capture_begin(void);
const char *capture_end(void);
