#include "protocol/message.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/log.h"

static _Atomic size_t grown_bytes; // of all messages

void message_release(struct message *message)
{
    if (message->bytes != message->local) {
        free(message->bytes);
        grown_bytes -= message->capacity;
    }
    message_init(message);
}

void message_refuse_size(struct message *message)
{
    log_once(LOG_WARN,
             "refused a call: its arguments or outputs may have %zu GiB, and those of all calls in "
             "progress %zu GiB; pass less at a time",
             MESSAGE_LIMIT / GIB, ALL_MESSAGES_LIMIT / GIB);
    message->failed = true;
}

bool message_grow(struct message *message, size_t more)
{
    bool was_local = message->bytes == message->local;
    if (!message->failed && more > MESSAGE_LIMIT - message->size)
        message_refuse_size(message);
    if (message->failed)
        return false;
    size_t needed = round_up(message->size + more, PAGE_BYTES) + PAGE_BYTES;
    size_t capacity =
        min_u64(max_u64(needed, round_up(message->capacity / 4 * 5, PAGE_BYTES)), MESSAGE_LIMIT);
    size_t growth = capacity - (was_local ? 0 : message->capacity);
    uint8_t *bytes = atomic_fetch_add(&grown_bytes, growth) + growth <= ALL_MESSAGES_LIMIT
                         ? realloc(was_local ? NULL : message->bytes, capacity)
                         : NULL;
    if (!bytes) {
        if (atomic_fetch_sub(&grown_bytes, growth) > ALL_MESSAGES_LIMIT)
            message_refuse_size(message);
        message->failed = true;
        return false;
    }
    if (was_local)
        memcpy(bytes, message->local, message->size);
    message->bytes = bytes;
    message->capacity = capacity;
    return true;
}

void put_string(struct message *message, const char *text)
{
    put_blob(message, text, text ? strlen(text) + 1 : 0);
}

void *take_sized_blob(struct reader *reader, size_t *size)
{
    uint64_t length = take_word(reader);
    void *bytes = length == BLOB_ABSENT ? NULL : take_field(reader, length);
    *size = bytes ? length : 0;
    return bytes;
}

void *take_blob(struct reader *reader, size_t size)
{
    size_t length;
    void *bytes = take_sized_blob(reader, &length);
    reader->failed |= bytes && length != size;
    return reader->failed ? NULL : bytes;
}

const char *take_string(struct reader *reader)
{
    size_t size;
    const char *text = take_sized_blob(reader, &size);
    reader->failed |= text && (!size || text[size - 1]);
    return reader->failed ? NULL : text;
}

void take_output(struct reader *reader, void *output, size_t size)
{
    const void *bytes = take_blob(reader, size);
    if (bytes && output)
        memcpy(output, bytes, size);
}
