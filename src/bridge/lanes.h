// Copies the rings of each lane to their likenesses on the other side, byte for byte. Each lane has
// its own credit, so one whose reader is blocked holds up no other.
#pragma once
#include "bridge/parcel.h"
#include "wire/lane.h"

#define CALLBACK_LANE LANE_LIMIT // its number between the gateways

// `role` is that of the local peer. Fails the session if the number or the file is unusable.
void lanes_add(uint64_t number, int file, enum lane_role role);

// Fixes what lanes_send() will send. Host memory must be brought up to date in between if this
// returns true: a request may start work, or a reply or callback may report some as finished.
bool lanes_look(void);

bool lanes_have_chosen(void);

// True if there was anything to send.
bool lanes_send(void);
bool lanes_send_progress(void); // how far the worker has got with deferred calls

// For PARCEL_LANE_BYTES, PARCEL_LANE_CREDIT and PARCEL_TAKEN.
void lanes_receive(const struct parcel *parcel, size_t payload_size);
