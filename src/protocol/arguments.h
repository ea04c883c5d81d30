// A kernel's arguments on the wire: a form, the offset of each argument, and the packed bytes.
#pragma once
#include "protocol/message.h"
#include "protocol/private_calls.h"

#define ARGUMENT_BYTES_LIMIT (32 * KIB)
#define EXTRA_WORDS 6 // two tags with their values, the end tag, and the size itself

enum argument_form {
    ARGUMENTS_NONE,
    ARGUMENTS_LISTED, // kernelParams
    ARGUMENTS_PACKED, // extra
};

// As read from a message, into which it points.
struct arguments {
    uint64_t form;
    const uint16_t *offsets;
    size_t count;
    uint8_t *bytes;
    size_t size;
};

// Returns the form and size in one number, for telling launches apart. Arguments that the driver
// would refuse fail the message.
uint64_t put_arguments(struct message *message, const struct parameter_place *places, size_t count,
                       void **listed, void **extra);

struct arguments take_arguments(struct reader *reader);

static inline size_t arguments_pointer_bytes(const struct arguments *arguments)
{
    return (arguments->count + EXTRA_WORDS) * sizeof(void *);
}

// Builds the arrays that the driver takes in `pointers`, which has arguments_pointer_bytes().
void arguments_point(const struct arguments *arguments, void **pointers, void ***listed,
                     void ***extra);
