// Turns on a contested GPU, as a manager and a worker share them.
#pragma once
#include <stdatomic.h>
#include <stdint.h>

struct account_turns {
    _Atomic uint32_t state;
};
