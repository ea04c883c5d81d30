// The addresses that belong to the worker. The client holds them with no access, so a pointer's
// value tells whose it is on both sides.
#pragma once
#include "base/numbers.h"

#define WINDOW_COUNT 4
#define USER_ADDRESS_LIMIT (128 * TIB)

// The driver asks for addresses from 8 GiB up for pools and large reservations.
#define LOW_BAND ((struct span){8 * GIB, 16 * TIB - 8 * GIB})

// Everything else that the worker maps lands in one window: the first that the client can hold.
static inline struct span layout_window(unsigned number)
{
    static const struct span windows[WINDOW_COUNT] = {
        {56 * TIB, 8 * TIB},
        {68 * TIB, 8 * TIB},
        {32 * TIB, 8 * TIB},
        {85 * TIB, 320 * GIB}, // ThreadSanitizer leaves a program only this, just below its code
    };
    return windows[number];
}
