// Hand-written cases. The tests find them in the sources, and run each in its own process.
#pragma once
#include "caller/trial.h"

struct echo_case {
    const char *name;
    void (*run)(void);
};

// Its transcript through culvert must be the one that it has on the echo driver.
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    static const struct echo_case name##_entry                                                     \
        __attribute__((used, section("echo_cases"))) = {#name, name};                              \
    static void name(void)

// It is about what the client does by itself, so it runs only there and makes its own checks.
#define CLIENT_CASE(name) CASE(name)
