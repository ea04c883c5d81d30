// The library's connection to its worker. Threads take turns on it; a forked child makes its own.
#pragma once
#include <stdatomic.h>

#include "nvml/private_calls.h"
#include "protocol/message.h"

struct call {
    struct message message; // the arguments, then the reply
    struct reader reply;
};

// Sends the message and waits. Unless the worker's NVML was called, the reply reads as empty.
nvmlReturn_t call_exchange(struct call *call, uint32_t number, const char *name, bool anytime);

// Frees the call. The result is `outcome`, unless a successful reply could not be read.
nvmlReturn_t call_end(struct call *call, nvmlReturn_t outcome);

// Logs the refusal the first time, and returns `outcome`.
nvmlReturn_t call_refuse(atomic_flag *said, const char *name, const char *reason,
                         nvmlReturn_t outcome);

bool is_initialised(void);
