#include <stdlib.h>

#include "protocol/request.h"
#include "unit.h"

#define FIELD_LIMIT 40
#define SIZE_BITS 14

enum field_kind {
    VALUE,
    BLOB,
    ABSENT_BLOB,
    STRING,
    KIND_COUNT
};

struct field {
    enum field_kind kind;
    size_t size;
    uint8_t bytes[(1 << SIZE_BITS) + 1];
};

static void put_random(struct message *message, struct field *field)
{
    field->kind = random_below(&dice, KIND_COUNT);
    field->size = random_size(&dice, SIZE_BITS);
    random_fill(&dice, field->bytes, field->size);
    field->bytes[field->size] = 0;
    if (field->kind == VALUE)
        put_value(message, field->bytes, field->size);
    else if (field->kind == STRING)
        put_string(message, (char *)field->bytes);
    else
        put_blob(message, field->kind == BLOB ? field->bytes : NULL, field->size);
}

static bool take_matches(struct reader *reader, const struct field *field)
{
    if (field->kind == STRING) {
        const char *text = take_string(reader);
        return text && strcmp(text, (const char *)field->bytes) == 0;
    }
    void *bytes =
        field->kind == VALUE ? take_field(reader, field->size) : take_blob(reader, field->size);
    if (field->kind == ABSENT_BLOB)
        return !bytes && !reader->failed;
    return bytes && (uintptr_t)bytes % FIELD_ALIGNMENT == 0 &&
           memcmp(bytes, field->bytes, field->size) == 0;
}

PROPERTY(fields_come_back_whole_or_the_reader_fails)
{
    static struct field fields[FIELD_LIMIT];
    struct message message;
    message_init(&message);
    for (int round = 0; round < 200; round++) {
        size_t count = random_below(&dice, FIELD_LIMIT);
        for (size_t i = 0; i < count; i++)
            put_random(&message, &fields[i]);
        struct reader whole = reader_of(&message, 0);
        struct reader cut = whole;
        cut.end -= random_below(&dice, message.size + 1);
        for (size_t i = 0; i < count; i++) {
            EXPECT(take_matches(&whole, &fields[i]));
            EXPECT(take_matches(&cut, &fields[i]) == (whole.at <= cut.end));
        }
        EXPECT(!message.failed && !whole.failed && whole.at == whole.end);
        EXPECT(cut.failed == (cut.end != whole.end));
        message_release(&message);
    }
}

// Lengths that are almost right, and ones that overflow a careless sum.
static uint64_t awkward_length(void)
{
    static const uint64_t bases[] = {0, 0, 0, MESSAGE_LIMIT + 1, 1ULL << 32, 1ULL << 63, -32ULL};
    uint64_t base = bases[random_below(&dice, COUNT_OF(bases))];
    return base + random_below(&dice, 32);
}

// Takes one field in some way. Returns it, with its size, if it lies within the message.
static const uint8_t *take_something(struct request *request, size_t *size)
{
    *size = awkward_length();
    const char *text;
    void *scratch;
    switch (random_below(&dice, 6)) {
    case 0:
        return take_field(&request->in, *size);
    case 1:
        return take_blob(&request->in, *size);
    case 2:
        return take_sized_blob(&request->in, size);
    case 3:
        text = take_string(&request->in);
        *size = text ? strlen(text) + 1 : 0;
        return (const uint8_t *)text;
    case 4:
        scratch = take_room(request, *size);
        break;
    default:
        scratch = take_aligned_blob(request, *size);
    }
    EXPECT(!scratch || (*size <= MESSAGE_LIMIT && (uintptr_t)scratch % 128 == 0));
    return NULL;
}

PROPERTY(garbage_never_leads_a_reader_out_of_bounds)
{
    static struct request request;
    size_t taken = 0;
    request_init(&request);
    for (int round = 0; round < 20000; round++) {
        size_t length = random_below(&dice, 100);
        uint8_t *bytes = malloc(length + 1);
        EXPECT(bytes);
        random_fill(&dice, bytes, length);
        for (size_t at = 0; at + sizeof(uint64_t) <= length; at += sizeof(uint64_t))
            memcpy(bytes + at, &(uint64_t){awkward_length()}, sizeof(uint64_t));
        request.in = (struct reader){bytes, bytes + length, false};
        for (int step = 0; step < 6; step++) {
            bool had_failed = request.in.failed;
            size_t size;
            const uint8_t *field = take_something(&request, &size);
            EXPECT(!field || (field >= bytes && size <= (size_t)(bytes + length - field)));
            EXPECT(request.in.at >= bytes && request.in.at <= request.in.end);
            EXPECT(!had_failed || (request.in.failed && !field && take_word(&request.in) == 0));
            taken += field != NULL;
        }
        request_reset(&request);
        free(bytes);
    }
    EXPECT(taken > 1000); // or the garbage was too crude to test anything
}

TEST(padding_leaks_nothing)
{
    struct message message;
    message_init(&message);
    memset(message.local, 0xff, sizeof message.local);
    put_blob(&message, "abc", 3);
    EXPECT(message.size == 16 && memcmp(message.bytes + 8, "abc\0\0\0\0", 8) == 0);
}

TEST(an_oversized_field_fails_the_message_for_good)
{
    static const size_t sizes[] = {MESSAGE_LIMIT + 1, SIZE_MAX - 3, SIZE_MAX};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct message message;
        message_init(&message);
        EXPECT(!message_extend(&message, sizes[i]));
        put_word(&message, 1);
        EXPECT(message.failed && message.size == 0);
        message_release(&message);
        put_room(&message, &message, sizes[i]);
        EXPECT(message.failed);
    }
}

TEST(an_output_is_written_only_at_its_exact_size)
{
    struct message message;
    char output[] = "....";
    message_init(&message);
    put_blob(&message, NULL, 4);
    put_blob(&message, "ab", 2);
    put_blob(&message, "wxyz", 4);
    struct reader reader = reader_of(&message, 0);
    take_output(&reader, output, 4);
    take_output(&reader, output, 2);
    EXPECT(!reader.failed && strcmp(output, "ab..") == 0);
    take_output(&reader, output, 3);
    EXPECT(reader.failed && strcmp(output, "ab..") == 0);
}

PROPERTY(scratch_memory_is_zeroed_and_never_shared)
{
    static struct request request;
    struct span given[20];
    request_init(&request);
    for (int round = 0; round < 30; round++) {
        for (size_t i = 0; i < COUNT_OF(given); i++) {
            size_t size = random_size(&dice, 17);
            uint8_t *memory = request_scratch(&request, size);
            EXPECT(memory && (uintptr_t)memory % 128 == 0);
            for (size_t at = 0; at < size; at++)
                EXPECT(memory[at] == 0);
            memset(memory, 0xff, size);
            given[i] = (struct span){(uintptr_t)memory, size};
            for (size_t k = 0; k < i; k++)
                EXPECT(given[k].start + given[k].size <= given[i].start ||
                       given[i].start + size <= given[k].start);
        }
        request_reset(&request);
    }
}

TEST(all_messages_share_one_limit)
{
    static struct message messages[ALL_MESSAGES_LIMIT / MESSAGE_LIMIT];
    struct message last;
    message_init(&last);
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
        message_init(&messages[i]);
        EXPECT(message_extend(&messages[i], MESSAGE_LIMIT));
    }
    EXPECT(!message_extend(&last, MIB));
    message_release(&last);
    for (size_t i = 0; i < COUNT_OF(messages); i++)
        message_release(&messages[i]);
    EXPECT(message_extend(&last, MIB));
    message_release(&last);
}

TEST(all_outputs_but_copies_share_a_small_limit)
{
    static struct request first, second, copy;
    setenv("CULVERT_LOG", "error", 1);
    copy.is_copy = true;
    message_init(&first.reply);
    EXPECT(request_scratch(&first, ALL_OUTPUTS_LIMIT / 2));
    EXPECT(!request_scratch(&second, ALL_OUTPUTS_LIMIT / 2) && second.in.failed);
    EXPECT(request_scratch(&copy, ALL_OUTPUTS_LIMIT));
    request_reset(&first);
    EXPECT(request_scratch(&second, ALL_OUTPUTS_LIMIT / 2));
}
