#include "protocol/arguments.h"

static void *put_empty_blob(struct message *message, size_t size)
{
    put_word(message, size);
    void *bytes = message_extend(message, size);
    return bytes ? memset(bytes, 0, size) : NULL;
}

static size_t put_listed(struct message *message, const struct parameter_place *places,
                         size_t count, void **listed)
{
    size_t size = 0;
    uint16_t *offsets = put_empty_blob(message, count * sizeof *offsets);
    for (size_t i = 0; offsets && i < count; i++) {
        offsets[i] = (uint16_t)places[i].offset;
        size = max_u64(size, (size_t)places[i].offset + places[i].size);
        message->failed |= !listed[i] && places[i].size;
    }
    message->failed |= size > ARGUMENT_BYTES_LIMIT;
    uint8_t *bytes = put_empty_blob(message, size);
    for (size_t i = 0; bytes && i < count; i++) {
        if (places[i].size == sizeof(uint64_t)) // the usual size, as one move
            memcpy(bytes + places[i].offset, listed[i], sizeof(uint64_t));
        else if (places[i].size)
            memcpy(bytes + places[i].offset, listed[i], places[i].size);
    }
    return size;
}

static size_t put_packed(struct message *message, void **extra)
{
    const void *bytes = NULL;
    size_t size = 0;
    for (; extra[0] != CU_LAUNCH_PARAM_END && !message->failed; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            bytes = extra[1];
        else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE && extra[1])
            size = *(size_t *)extra[1];
        else
            message->failed = true;
    }
    message->failed |= size > ARGUMENT_BYTES_LIMIT || (size && !bytes);
    put_blob(message, NULL, 0);
    put_blob(message, bytes, size);
    return size;
}

uint64_t put_arguments(struct message *message, const struct parameter_place *places, size_t count,
                       void **listed, void **extra)
{
    if (extra && extra[0] == CU_LAUNCH_PARAM_END)
        extra = NULL;
    message->failed |= listed && extra;
    uint64_t form = listed ? ARGUMENTS_LISTED : extra ? ARGUMENTS_PACKED : ARGUMENTS_NONE;
    put_word(message, form);
    if (listed)
        return form << 32 | put_listed(message, places, count, listed);
    return extra ? form << 32 | put_packed(message, extra) : 0;
}

struct arguments take_arguments(struct reader *reader)
{
    struct arguments arguments = {.form = take_word(reader)};
    if (arguments.form == ARGUMENTS_NONE)
        return arguments;
    arguments.offsets = take_sized_blob(reader, &arguments.count);
    arguments.count /= sizeof *arguments.offsets;
    arguments.bytes = take_sized_blob(reader, &arguments.size);
    reader->failed |= arguments.form > ARGUMENTS_PACKED || arguments.size > ARGUMENT_BYTES_LIMIT ||
                      (arguments.count && !arguments.bytes);
    for (size_t i = 0; i < arguments.count; i++)
        reader->failed |= arguments.offsets[i] > arguments.size;
    return reader->failed ? (struct arguments){0} : arguments;
}

void arguments_point(const struct arguments *arguments, void **pointers, void ***listed,
                     void ***extra)
{
    *listed = arguments->form == ARGUMENTS_LISTED ? pointers : NULL;
    *extra = arguments->form == ARGUMENTS_PACKED ? pointers : NULL;
    for (size_t i = 0; *listed && i < arguments->count; i++)
        pointers[i] = arguments->bytes + arguments->offsets[i];
    if (*extra) {
        pointers[0] = CU_LAUNCH_PARAM_BUFFER_POINTER;
        pointers[1] = arguments->bytes;
        pointers[2] = CU_LAUNCH_PARAM_BUFFER_SIZE;
        pointers[3] = &pointers[5];
        pointers[4] = CU_LAUNCH_PARAM_END;
        memcpy(&pointers[5], &arguments->size, sizeof arguments->size);
    }
}
