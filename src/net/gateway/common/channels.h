// Copies the rings of each channel to their likenesses on the other side, byte for byte. Each
// channel has its own credit, so one whose reader is blocked holds up no other.
#pragma once
#include "net/gateway/common/packet.h"
#include "protocol/channel.h"

#define CALLBACK_CHANNEL CHANNEL_LIMIT // its number between the gateways

// `role` is that of the local peer. Fails the session if the number or the file is unusable.
void channels_add(uint64_t number, int file, enum channel_role role);

// Fixes what channels_send() will send. Host memory must be brought up to date in between if this
// returns true: a request may start work, or a reply or callback may report some as finished.
bool channels_look(void);

bool channels_have_chosen(void);

// While it holds, the worker gets no more calls. It still hears when a callback has ended.
void channels_hold_calls(bool holds);

// True if there was anything to send.
bool channels_send(void);
bool channels_send_progress(void); // how far the worker has got with deferred calls

// For PACKET_CHANNEL_BYTES, PACKET_CHANNEL_CREDIT and PACKET_TAKEN.
void channels_receive(const struct packet *packet, size_t payload_size);
