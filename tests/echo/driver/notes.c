#include "driver/notes.h"

#include <stdarg.h>
#include <stdio.h>

#include "random.h"

#define KEPT_BYTES (64 * KIB)
#define KEPT_COUNT_LIMIT 9
#define NAME_BYTES 12
#define DIGEST_ROOM 64

_Thread_local const char *call_variant = "";

static _Thread_local struct script script;
static _Thread_local struct {
    const char *name;
    bool watched;
    bool lacks_an_output;
    uint64_t inputs; // a hash
} call;

// Long lists leave room for the line's end, whose hash covers them all the same.
__attribute__((format(printf, 2, 3))) static void write_note(size_t spare, const char *format, ...)
{
    size_t used = strlen(script.notes);
    if (!call.watched || used + spare >= sizeof script.notes)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(script.notes + used, sizeof script.notes - used - spare, format, arguments);
    va_end(arguments);
}

void script_exchange(struct script *exchanged)
{
    struct script next = *exchanged;
    *exchanged = script;
    script = next;
    script.notes[0] = '\0';
}

bool script_watches(const char *name)
{
    return strcmp(script.watched, name) == 0;
}

void call_begin(const char *name)
{
    call.name = name;
    call.watched = script_watches(name);
    call.lacks_an_output = false;
    call.inputs = hash_bytes(script.salt, name, strlen(name));
    write_note(DIGEST_ROOM, "  driver: %s%s context=%p mode=%d", name, call_variant,
               (void *)current_context, capture_mode);
}

bool call_is(const char *name)
{
    return strcmp(call.name, name) == 0;
}

bool call_is_watched(void)
{
    return call.watched;
}

CUresult call_result(void)
{
    if (call.watched)
        return script.result;
    return call.lacks_an_output ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult call_end(void)
{
    write_note(0, " all=%lx\n", call.inputs);
    return call_result();
}

// A short value stands for itself, which makes a difference easy to read.
static uint64_t digest(const void *bytes, size_t size)
{
    uint64_t value = 0;
    if (size > sizeof value)
        return hash_bytes(size, bytes, size);
    if (size)
        memcpy(&value, bytes, size);
    return value;
}

void note_contents(const char *name, const void *bytes, size_t size)
{
    if (bytes)
        write_note(DIGEST_ROOM, " %s[%zu]=%lx", name, size, digest(bytes, size));
    else
        write_note(DIGEST_ROOM, " %s=null", name);
}

void note_bytes(const char *name, const void *bytes, size_t size)
{
    note_contents(name, bytes, size);
    if (bytes)
        call.inputs = hash_word(call.inputs + size, digest(bytes, size));
}

void note_string(const char *name, const char *text)
{
    note_bytes(name, text, text ? strlen(text) : 0);
}

void note_room(const char *name, const void *output)
{
    call.lacks_an_output |= !output;
    write_note(DIGEST_ROOM, " %s=%s", name, output ? "room" : "null");
}

uint64_t answer_word(const char *name)
{
    return random_word(&(struct random){hash_bytes(call.inputs, name, strlen(name))});
}

void answer(const char *name, void *output, size_t size)
{
    if (output && !call_result())
        random_fill(&(struct random){answer_word(name)}, output, size);
}

void answer_in_part(const char *name, void *output, size_t size)
{
    struct random random = {answer_word(name)};
    for (size_t i = 0; output && i < size; i++)
        if (i % 2 == size % 3 % 2)
            ((uint8_t *)output)[i] = (uint8_t)random_word(&random);
}

void answer_address(const char *name, CUdeviceptr *output)
{
    if (output && !call_result())
        *output = ANSWERED_ADDRESSES + answer_word(name) % ADDRESS_SPREAD;
}

void answer_size(const char *name, size_t *output)
{
    if (output && !call_result())
        *output = answer_word(name) % SIZE_LIMIT;
}

size_t kept_count(void)
{
    return 1 + answer_word("count") % KEPT_COUNT_LIMIT;
}

void answer_count(size_t *output)
{
    if (output && !call_result())
        *output = kept_count();
}

void *kept_memory(const char *name, size_t size)
{
    static _Thread_local _Alignas(16) uint8_t memory[KEPT_BYTES];
    static _Thread_local size_t used;
    if (size > sizeof memory - used)
        used = 0;
    void *kept = memory + used;
    used += round_up(size, 16);
    random_fill(&(struct random){answer_word(name)}, kept, size);
    return kept;
}

void answer_kept(const char *name, void *pointer_output, size_t size)
{
    if (pointer_output && !call_result())
        *(void **)pointer_output = kept_memory(name, size);
}

void answer_name(const char **output)
{
    if (!output || call_result())
        return;
    char *name = kept_memory("name", NAME_BYTES + kept_count());
    snprintf(name, NAME_BYTES + kept_count(), "name%lx", answer_word("name"));
    *output = name;
}
