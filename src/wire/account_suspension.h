// Suspension, as a manager and a worker share it.
#pragma once
#include <stdatomic.h>
#include <stdint.h>

struct account_suspension {
    _Atomic uint32_t state;
};
