#include "nvml/worker/codecs.h"

#include "nvml/worker/handles.h"

struct versioned {
    size_t size; // as it was sent
    alignas(16) uint8_t record[];
};

void *take_handle(struct request *request, enum handle_kind kind)
{
    return handle_of(take_word(&request->in), kind);
}

void *take_new_handle(struct request *request, enum handle_kind kind)
{
    (void)kind;
    return take_room(request, sizeof(void *));
}

void give_new_handle(struct request *request, int outcome, const void *output,
                     enum handle_kind kind)
{
    void *id = NULL;
    if (!outcome && output) {
        void *handle;
        memcpy(&handle, output, sizeof handle);
        id = id_of(handle, kind);
        request->reply.failed |= handle && !id;
    }
    put_blob(&request->reply, id ? &id : NULL, sizeof id);
}

char *take_text(struct request *request, size_t length)
{
    return take_room(request, length);
}

void give_text(struct request *request, int outcome, const char *text, size_t length)
{
    if (outcome || !text)
        put_blob(&request->reply, NULL, 0);
    else
        put_blob(&request->reply, text, min_u64(strnlen(text, length) + 1, length));
}

// NVML goes by the version word, so there is room for what that claims, whatever was sent.
void *take_versioned(struct request *request)
{
    size_t size;
    uint32_t word;
    const void *sent = take_sized_blob(&request->in, &size);
    request->in.failed |= sent && (size < sizeof word || size > VERSIONED_LIMIT);
    if (!sent || request->in.failed)
        return NULL;
    memcpy(&word, sent, sizeof word);
    struct versioned *copy =
        request_scratch(request, sizeof *copy + max_u64(VERSIONED_SIZE(word), VERSIONED_LIMIT));
    if (!copy)
        return NULL;
    copy->size = size;
    return memcpy(copy->record, sent, size);
}

void give_versioned(struct request *request, int outcome, const void *record)
{
    size_t size = 0;
    if (record)
        memcpy(&size, (const char *)record - offsetof(struct versioned, record), sizeof size);
    put_blob(&request->reply, outcome ? NULL : record, size);
}

void *take_whole_list(struct request *request, const unsigned *count, size_t unit)
{
    (void)count;
    return take_room(request, WHOLE_LIST_LIMIT * unit);
}

void give_whole_list(struct request *request, int outcome, const void *list, const unsigned *count,
                     size_t unit)
{
    if (outcome || !count)
        put_blob(&request->reply, NULL, 0);
    else
        put_blob(&request->reply, list, min_u64(*count, WHOLE_LIST_LIMIT) * unit);
}
