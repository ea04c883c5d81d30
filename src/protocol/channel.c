#include "protocol/channel.h"

#include "os/shared_file.h"

#define RECEIVED_AT_ONCE (128 * KIB)

bool channel_open(struct channel_end *end, int file, enum channel_role role,
                  const struct wait_policy *wait)
{
    struct channel_memory *memory = shared_file_map(file, 0, sizeof *memory);
    if (!memory)
        return false;
    struct ring requests = {.counters = &memory->request_counters,
                            .bytes = memory->requests,
                            .capacity = sizeof memory->requests,
                            .wait = wait};
    struct ring replies = {.counters = &memory->reply_counters,
                           .bytes = memory->replies,
                           .capacity = sizeof memory->replies,
                           .wait = wait};
    *end = role == CHANNEL_ASKS ? (struct channel_end){memory, requests, replies}
                                : (struct channel_end){memory, replies, requests};
    return true;
}

bool channel_send(struct channel_end *end, struct message *message)
{
    uint32_t size = (uint32_t)message->size;
    memcpy(message->bytes, &size, sizeof size);
    bool sent = ring_write(&end->out, message->bytes, size);
    ring_align(&end->out);
    return sent;
}

bool channel_receive(struct channel_end *end, struct message *message, size_t header_size)
{
    uint32_t size;
    if (!ring_read(&end->in, &size, sizeof size) || size < header_size || size % FIELD_ALIGNMENT ||
        size > MESSAGE_LIMIT)
        return false;
    // The size is only a claim, so the memory grows as the bytes come.
    for (size_t got = sizeof size; got < size; got = message->size) {
        if (!message_extend(message, min_u64(size - message->size, RECEIVED_AT_ONCE)) ||
            !ring_read(&end->in, message->bytes + got, message->size - got))
            return false;
    }
    memcpy(message->bytes, &size, sizeof size);
    ring_align(&end->in);
    return true;
}
