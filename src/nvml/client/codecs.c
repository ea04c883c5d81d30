#include "nvml/client/codecs.h"

#define HIGHEST_LIKELY_VERSION 15

void put_handle(struct call *call, const void *handle, enum handle_kind kind)
{
    (void)kind; // the worker checks it
    put_word(&call->message, (uintptr_t)handle);
}

void put_new_handle(struct call *call, const void *output, enum handle_kind kind)
{
    (void)kind;
    put_room(&call->message, output, sizeof(void *));
}

void got_new_handle(struct call *call, void *output, enum handle_kind kind)
{
    (void)kind;
    take_output(&call->reply, output, sizeof(void *));
}

void put_text(struct call *call, const char *text, size_t length)
{
    put_room(&call->message, text, length);
}

void got_text(struct call *call, char *text, size_t length)
{
    size_t size;
    const char *reply = take_sized_blob(&call->reply, &size);
    call->reply.failed |= size > length;
    if (reply && text && !call->reply.failed)
        memcpy(text, reply, size);
}

// A word that was never set says nothing of the struct's size. It goes alone, to be rejected.
static size_t versioned_size(const void *record)
{
    uint32_t word;
    if (!record)
        return 0;
    memcpy(&word, record, sizeof word);
    bool likely = VERSIONED_NUMBER(word) >= 1 && VERSIONED_NUMBER(word) <= HIGHEST_LIKELY_VERSION &&
                  VERSIONED_SIZE(word) >= sizeof word && VERSIONED_SIZE(word) <= VERSIONED_LIMIT;
    return likely ? VERSIONED_SIZE(word) : sizeof word;
}

void put_versioned(struct call *call, const void *record)
{
    put_blob(&call->message, record, versioned_size(record));
}

void got_versioned(struct call *call, void *record)
{
    take_output(&call->reply, record, versioned_size(record));
}

void put_whole_list(struct call *call, const void *list, const unsigned *count, size_t unit)
{
    (void)count;
    put_room(&call->message, list, WHOLE_LIST_LIMIT * unit);
}

void got_whole_list(struct call *call, void *list, const unsigned *count, size_t unit)
{
    size_t size;
    const void *reply = take_sized_blob(&call->reply, &size);
    if (!reply || !list || !count)
        return;
    call->reply.failed |= size != min_u64(*count, WHOLE_LIST_LIMIT) * unit;
    if (!call->reply.failed)
        memcpy(list, reply, size);
}
