// The client never sees NVML's handles, which are addresses in this process, only tokens for them.
// So a stale or made-up one cannot crash NVML, and none names a GPU that the server does not offer.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "nvml/layouts.h"

// Null for a token that was never given out, which NVML then rejects as it would natively.
void *handle_of(uint64_t token, enum handle_kind kind);

// The handle's token, which is new if need be. Null for null, and if memory ran out.
void *token_of(void *handle, enum handle_kind kind);

void handle_forget(void *handle);
