// Building and reading messages. Every field takes a multiple of 8 bytes, little-endian:
//   a value: its bytes
//   a blob:  its 64-bit length, or BLOB_ABSENT for a null pointer; then its bytes
//   a room:  the same without the bytes; it asks for an output of that length
#pragma once
#include <stdalign.h>
#include <stdbool.h>

#include "base/numbers.h"

#define MESSAGE_LIMIT (2 * GIB)
#define ALL_MESSAGES_LIMIT (4 * GIB)  // of one process at one time, however many channels it has
#define MESSAGE_LOCAL_BYTES (5 * KIB) // a launch with 4 KiB of arguments needs no allocation
#define FIELD_ALIGNMENT 8
#define BLOB_ABSENT UINT64_MAX

// A failure is sticky and later calls do nothing, so one test at the end is enough.
struct message {
    uint8_t *bytes;
    size_t size;
    size_t capacity;
    bool failed;
    alignas(16) uint8_t local[MESSAGE_LOCAL_BYTES];
};

// The same holds here: after a failure, values read as zero and blobs as null.
struct reader {
    uint8_t *at;
    uint8_t *end;
    bool failed;
};

static inline void message_init(struct message *message)
{
    message->bytes = message->local;
    message->size = 0;
    message->capacity = sizeof message->local;
    message->failed = false;
}

// Frees what the message grew into, and leaves it empty.
void message_release(struct message *message);

bool message_grow(struct message *message, size_t more);
void message_refuse_size(struct message *message);

// Appends a field and returns it for the caller to fill; NULL on failure. Its padding is zeroed.
static inline void *message_extend(struct message *message, size_t size)
{
    if ((message->failed || size > message->capacity - message->size) &&
        !message_grow(message, size))
        return NULL;
    uint8_t *field = message->bytes + message->size;
    message->size += round_up(size, FIELD_ALIGNMENT);
    if (size % FIELD_ALIGNMENT)
        memset(message->bytes + message->size - FIELD_ALIGNMENT, 0, FIELD_ALIGNMENT);
    return field;
}

static inline void put_value(struct message *message, const void *value, size_t size)
{
    void *field = message_extend(message, size);
    if (field)
        memcpy(field, value, size);
}

static inline void put_word(struct message *message, uint64_t word)
{
    put_value(message, &word, sizeof word);
}

static inline void put_room(struct message *message, const void *output, size_t size)
{
    if (output && size > MESSAGE_LIMIT)
        message_refuse_size(message);
    put_word(message, output ? size : BLOB_ABSENT);
}

static inline void put_blob(struct message *message, const void *bytes, size_t size)
{
    put_room(message, bytes, size);
    if (bytes)
        put_value(message, bytes, size);
}

void put_string(struct message *message, const char *text);

// Reads the message from `offset` on.
static inline struct reader reader_of(struct message *message, size_t offset)
{
    return (struct reader){message->bytes + offset, message->bytes + message->size, false};
}

// The next field, in place; NULL if it runs past the end.
static inline void *take_field(struct reader *reader, uint64_t size)
{
    uint64_t left = round_down((uint64_t)(reader->end - reader->at), FIELD_ALIGNMENT);
    if (reader->failed || size > left) {
        reader->failed = true;
        return NULL;
    }
    void *field = reader->at;
    reader->at += round_up(size, FIELD_ALIGNMENT);
    return field;
}

static inline void take_value(struct reader *reader, void *value, size_t size)
{
    const void *field = take_field(reader, size);
    if (field)
        memcpy(value, field, size);
    else
        memset(value, 0, size);
}

static inline uint64_t take_word(struct reader *reader)
{
    uint64_t word;
    take_value(reader, &word, sizeof word);
    return word;
}

// A blob of any length, which is stored in `size`.
void *take_sized_blob(struct reader *reader, size_t *size);

// A blob that must be absent or have exactly this length.
void *take_blob(struct reader *reader, size_t size);

const char *take_string(struct reader *reader);

// Copies a blob of exactly this length to `output`; an absent one leaves it as it is.
void take_output(struct reader *reader, void *output, size_t size);
