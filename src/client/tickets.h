// Tickets (see wire/notes.h) come from a block of pinned memory that each context has for them.
#pragma once
#include "client/state.h"

// Takes one of the current context's. Its word is null if none can be had. Takes the state lock.
struct ticket ticket_take(void);

// The block goes with the context. Needs the state lock.
void tickets_drop_all(struct context *context);

static inline bool ticket_is_done(struct ticket ticket)
{
    return (int32_t)(*ticket.word - ticket.value) >= 0;
}

// Whether the driver would accept a stream's wait for the word, or its write. Takes the state lock.
bool is_ticket(CUdeviceptr address);

// Has the stream write the ticket when it gets there, and the gateway then fetch `download`.
CUresult ticket_follow(struct ticket ticket, CUstream stream, struct span download);
