// The client never sees NVML's handles, which are addresses in this process, only ids for them.
// So a stale or made-up one cannot crash NVML, and none names a GPU that the server does not offer.
#pragma once
#include <stdbool.h>
#include <stdint.h>

#include "nvml/layouts.h"
#include "nvml/private_calls.h"

#define DEVICE_LIMIT 256

struct offer {
    nvmlDevice_t device;
    nvmlReturn_t outcome; // a GPU that is lost or forbidden keeps its index
};

extern struct offer offers[DEVICE_LIMIT];
extern unsigned offer_count;

nvmlDevice_t offered_device(unsigned index); // null if there is none
bool offered_index(nvmlDevice_t device, unsigned *index);

// Null for an id that was never given out, which NVML then rejects as it would natively.
void *handle_of(uint64_t id, enum handle_kind kind);

// The handle's id, which is new if need be. Null for null, and if memory ran out.
void *id_of(void *handle, enum handle_kind kind);

void handle_forget(void *handle);
