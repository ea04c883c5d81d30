// The memory that the NVML library shares with its worker, which sends it with the welcome. It
// holds one call at a time: the client fills it and raises `asked`, and the worker fills it again
// and raises `answered` to the same value. Each side copies a message out before reading it.
#pragma once
#include "os/futex_counter.h"
#include "protocol/message.h"

#define MAILBOX_CAPACITY (4 * MIB) // only the pages that are used take memory

struct mailbox {
    struct futex_counter asked;
    struct futex_counter answered;
    _Atomic uint32_t code; // the call's wire number, then its outcome
    _Atomic uint32_t size;
    uint8_t bytes[MAILBOX_CAPACITY];
};

static inline bool mailbox_fits(const struct message *message)
{
    return !message->failed && message->size <= MAILBOX_CAPACITY;
}

static inline void mailbox_write(struct mailbox *mailbox, uint32_t code,
                                 const struct message *message)
{
    memcpy(mailbox->bytes, message->bytes, message->size);
    mailbox->size = (uint32_t)message->size;
    mailbox->code = code;
}

// Replaces the message, which fails if the size is impossible. Returns the code.
static inline uint32_t mailbox_read(const struct mailbox *mailbox, struct message *message)
{
    uint32_t size = mailbox->size;
    message_release(message);
    message->failed = size > MAILBOX_CAPACITY || size % FIELD_ALIGNMENT;
    put_value(message, mailbox->bytes, size);
    return mailbox->code;
}
