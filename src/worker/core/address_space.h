// Keeps the worker's mappings where the client expects them, and the rest free for the client's.
#pragma once
#include "protocol/cuda_api.h"
#include "protocol/greeting.h"

// Holds every free address outside the window and the low band, so that mmap, and with it the
// driver, allocates in the window. Call it before the driver is loaded.
bool address_space_confine(const struct hello *hello);

// Whether the client has mapped all of these bytes, or sent them with the copy being served.
bool address_space_is_clients(struct span bytes);

// Gives access to pages that the client has mapped fenced.
bool address_space_open(struct span pages);

// As cvMapHost and cvUnmapHost. The caller closes the descriptor.
CUresult address_space_map(int descriptor, uint64_t offset, struct span home, int placement,
                           uint64_t *alias);
CUresult address_space_unmap(uint64_t home, uint64_t alias, uint64_t size);

// The driver's reservations. The client may map its memory in one, and the driver then pins that as
// it does any other. The third says whether that reservation has any.
void address_space_reserve(struct span span);
void address_space_unreserve(struct span span);
bool address_space_is_mapped_in_reservation(struct span span);
extern _Atomic uint64_t bytes_mapped_in_reservations;

// How much of the client's memory is mapped.
uint64_t address_space_client_bytes(void);
