// The device code of these kernels is in tests/programs/kernels.cuh, bench/ and examples/. Those
// with C++ names belong to programs that are written for a GPU, and run unchanged in a container.
#include "twins.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "allocation.h"
#include "queue.h"

// Returns the pointer, or ends the kernel with a fault as a device would.
static void *reach(struct kernel_run *run, const volatile void *pointer, size_t size)
{
    pthread_mutex_lock(&sim_lock);
    bool allowed = kernel_can_reach(run->context, (uintptr_t)pointer, size);
    pthread_mutex_unlock(&sim_lock);
    if (!allowed)
        longjmp(run->on_fault, 1);
    return (void *)pointer;
}

static uint32_t *reach_words(struct kernel_run *run, const uint32_t *words, size_t count)
{
    return reach(run, words, count * sizeof *words);
}

static void print(struct kernel_run *run, const char *text)
{
    CUcontext context = run->context;
    size_t length = strlen(text);
    pthread_mutex_lock(&sim_lock);
    context->printed = realloc(context->printed, context->printed_size + length + 1);
    if (!context->printed)
        abort();
    memcpy(context->printed + context->printed_size, text, length + 1);
    context->printed_size += length;
    pthread_mutex_unlock(&sim_lock);
}

// How many of `count` elements get a thread, in a kernel with one thread for each.
static size_t covered(const struct kernel_run *run, size_t count)
{
    return min_u64(count, (size_t)run->shape.grid[0] * run->shape.block[0]);
}

static void do_nothing(struct kernel_run *run)
{
}

struct saxpy_arguments {
    uint32_t count;
    float a;
    const float *x;
    float *y;
};

static void saxpy(struct kernel_run *run)
{
    const struct saxpy_arguments *in = run->arguments;
    size_t count = covered(run, in->count);
    const float *x = reach(run, in->x, count * sizeof *x);
    float *y = reach(run, in->y, count * sizeof *y);
    for (size_t i = 0; i < count; i++)
        y[i] += in->a * x[i];
}

struct add_arguments {
    uint32_t *words;
    uint32_t count;
    uint32_t amount;
};

static void add_to_each(struct kernel_run *run)
{
    const struct add_arguments *in = run->arguments;
    size_t count = covered(run, in->count);
    uint32_t *words = reach_words(run, in->words, count);
    for (size_t i = 0; i < count; i++)
        words[i] += in->amount;
}

struct word_arguments {
    uint32_t *word;
    uint32_t value;
};

static void fold_word(struct kernel_run *run)
{
    const struct word_arguments *in = run->arguments;
    uint32_t *word = reach_words(run, in->word, 1);
    *word = *word * 31 + in->value;
}

static void store_word(struct kernel_run *run)
{
    const struct word_arguments *in = run->arguments;
    __atomic_store_n(reach_words(run, in->word, 1), in->value, __ATOMIC_SEQ_CST);
}

static void await_word(struct kernel_run *run)
{
    const struct word_arguments *in = run->arguments;
    while (__atomic_load_n(reach_words(run, in->word, 1), __ATOMIC_SEQ_CST) != in->value &&
           queue_keep_waiting(run->context))
        ;
}

static void store_through_link(struct kernel_run *run)
{
    const struct word_arguments *in = run->arguments;
    uint32_t **link = reach(run, in->word, sizeof *link);
    *reach_words(run, *link, 1) = in->value;
}

static void store_shape(struct kernel_run *run)
{
    const struct word_arguments *in = run->arguments;
    memcpy(reach(run, in->word, sizeof run->shape), &run->shape, sizeof run->shape);
}

struct number_argument {
    uint32_t number;
};

static void pause_microseconds(struct kernel_run *run)
{
    const struct number_argument *in = run->arguments;
    usleep(in->number);
}

static void work_and_count(struct kernel_run *run)
{
    const struct word_arguments *in = run->arguments;
    usleep(in->value);
    __atomic_fetch_add(reach_words(run, in->word, 1), 1, __ATOMIC_SEQ_CST);
}

static void say_number(struct kernel_run *run)
{
    const struct number_argument *in = run->arguments;
    char text[64];
    snprintf(text, sizeof text, "the device says %u\n", in->number);
    print(run, text);
}

static void raise_totals(struct kernel_run *run)
{
    const struct number_argument *in = run->arguments;
    *run->variables.device_total += run->variables.weights[in->number % 4];
    *run->variables.managed_total += 1;
}

struct mixed_arguments {
    int8_t tiny;
    struct {
        alignas(16) double real;
        int64_t *sum;
        int16_t shorts[3];
    } record;
    int16_t small;
    int64_t large;
};

static void sum_mixed(struct kernel_run *run)
{
    const struct mixed_arguments *in = run->arguments;
    int64_t *sum = reach(run, in->record.sum, sizeof *sum);
    *sum = in->tiny + (int64_t)in->record.real + in->record.shorts[2] + in->small + in->large;
}

struct table_arguments {
    uint32_t *sum;
    uint32_t table[4000]; // beyond the 4 KiB that launches were once limited to
};

static void sum_table(struct kernel_run *run)
{
    const struct table_arguments *in = run->arguments;
    uint32_t sum = 0;
    for (size_t i = 0; i < COUNT_OF(in->table); i++)
        sum += in->table[i];
    *reach_words(run, in->sum, 1) = sum;
}

struct vector_arguments {
    const uint32_t *a;
    const uint32_t *b;
    uint32_t *sum;
    uint32_t count;
};

static void vector_add(struct kernel_run *run)
{
    const struct vector_arguments *in = run->arguments;
    size_t count = covered(run, in->count);
    const uint32_t *a = reach_words(run, in->a, count);
    const uint32_t *b = reach_words(run, in->b, count);
    uint32_t *sum = reach_words(run, in->sum, count);
    for (size_t i = 0; i < count; i++)
        sum[i] = a[i] + b[i];
}

static void add_weights(struct kernel_run *run)
{
    for (size_t i = 0; i < covered(run, WEIGHT_COUNT); i++)
        *reach_words(run, run->variables.total, 1) += run->variables.weights[i];
}

struct unpack_arguments {
    int8_t first;
    struct {
        alignas(16) int8_t tag;
        double scale;
        int16_t steps[3];
        int64_t *out;
    } record;
    int16_t slot;
    double factor;
    bool last;
};

static void unpack(struct kernel_run *run)
{
    const struct unpack_arguments *in = run->arguments;
    int64_t *out = reach(run, in->record.out + in->slot, sizeof *out);
    *out = in->first + in->record.tag + (int64_t)(in->record.scale * in->factor) +
           in->record.steps[2] + in->last;
}

static void greet(struct kernel_run *run)
{
    int number = (int)((const struct number_argument *)run->arguments)->number;
    char text[64];
    snprintf(text, sizeof text, "device says %d hello %.2f\n", number, number / 4.0);
    print(run, text);
}

struct bytes_arguments {
    uint8_t *bytes;
    size_t size;
};

// A block for each row, and a thread for each byte of it. The size is the pitch.
static void add_row(struct kernel_run *run)
{
    const struct bytes_arguments *in = run->arguments;
    for (size_t y = 0; y < run->shape.grid[0]; y++) {
        uint8_t *row = reach(run, in->bytes + y * in->size, run->shape.block[0]);
        for (size_t x = 0; x < run->shape.block[0]; x++)
            row[x] += y;
    }
}

static void raise_bytes(struct kernel_run *run)
{
    const struct bytes_arguments *in = run->arguments;
    uint8_t *bytes = reach(run, in->bytes, in->size);
    for (size_t i = 0; i < in->size; i++)
        bytes[i]++;
}

// A block for the first word of each MiB.
static void raise_stamps(struct kernel_run *run)
{
    const struct word_arguments *in = run->arguments;
    for (size_t i = 0; i < run->shape.grid[0]; i++)
        *(uint64_t *)reach(run, (uint8_t *)in->word + i * MIB, sizeof(uint64_t)) += 5;
}

struct digest_arguments {
    const uint32_t *frames;
    const uint32_t *key;
    uint64_t *digests;
};

// The worker's own kernel, in src/worker/backing/digests.c.
__attribute__((no_sanitize("address", "thread", "undefined"))) static void
digest_frames(struct kernel_run *run)
{
    const struct digest_arguments *in = run->arguments;
    const size_t words = 2 * MIB / sizeof(uint32_t), sums = 4, frames = run->shape.grid[1];
    const uint32_t *data = reach_words(run, in->frames, frames * words);
    const uint32_t *key = reach_words(run, in->key, words + 4 * sums);
    uint64_t *digests = reach(run, in->digests, frames * sums * sizeof *digests);
    for (size_t n = 0; n < frames * sums; n++) {
        const uint32_t *frame = data + n / sums * words, *shifted = key + n % sums * 4;
        uint64_t sum = 0;
        for (size_t i = 0; i < words; i += 2)
            sum += (uint64_t)(frame[i] + shifted[i]) * (frame[i + 1] + shifted[i + 1]);
        digests[n] += sum;
    }
}

// clang-format off
#define FIELD(type, name) {offsetof(struct type, name), sizeof(__typeof__(((struct type *)0)->name))}
#define WORD_AND_VALUE {FIELD(word_arguments, word), FIELD(word_arguments, value)}
#define BYTES_AND_SIZE {FIELD(bytes_arguments, bytes), FIELD(bytes_arguments, size)}
#define ONE_NUMBER {FIELD(number_argument, number)}

const struct twin twins[] = {
    {"digest_frames", digest_frames, .parameters = {FIELD(digest_arguments, frames),
                                                    FIELD(digest_arguments, key),
                                                    FIELD(digest_arguments, digests)}},
    {"do_nothing", do_nothing, .parameters = {{0}}},
    {"saxpy", saxpy, .parameters = {FIELD(saxpy_arguments, count), FIELD(saxpy_arguments, a),
                                    FIELD(saxpy_arguments, x), FIELD(saxpy_arguments, y)}},
    {"add_to_each", add_to_each, .parameters = {FIELD(add_arguments, words),
                                                FIELD(add_arguments, count),
                                                FIELD(add_arguments, amount)}},
    {"fold_word", fold_word, .parameters = WORD_AND_VALUE},
    {"fold_in_narrow_block", fold_word, WORD_AND_VALUE, .thread_limit = 64},
    {"store_word", store_word, .parameters = WORD_AND_VALUE},
    {"await_word", await_word, .parameters = WORD_AND_VALUE},
    {"store_through_link", store_through_link, .parameters = WORD_AND_VALUE},
    {"store_shape", store_shape, .parameters = {FIELD(word_arguments, word)}},
    {"pause_microseconds", pause_microseconds, .parameters = ONE_NUMBER},
    {"work_and_count", work_and_count, .parameters = WORD_AND_VALUE},
    {"say_number", say_number, .parameters = ONE_NUMBER},
    {"raise_totals", raise_totals, ONE_NUMBER, .uses_variables = true},
    {"sum_mixed", sum_mixed, .parameters = {FIELD(mixed_arguments, tiny),
                                            FIELD(mixed_arguments, record),
                                            FIELD(mixed_arguments, small),
                                            FIELD(mixed_arguments, large)}},
    {"sum_table", sum_table, .parameters = {FIELD(table_arguments, sum),
                                            FIELD(table_arguments, table)}},
    {"_Z10vector_addPKiS0_Pii", vector_add, .parameters = {FIELD(vector_arguments, a),
                                                           FIELD(vector_arguments, b),
                                                           FIELD(vector_arguments, sum),
                                                           FIELD(vector_arguments, count)}},
    {"_Z6unpackc5Mixedsdb", unpack, .parameters = {FIELD(unpack_arguments, first),
                                                   FIELD(unpack_arguments, record),
                                                   FIELD(unpack_arguments, slot),
                                                   FIELD(unpack_arguments, factor),
                                                   FIELD(unpack_arguments, last)}},
    {"_Z11add_weightsv", add_weights, {{0}}, .uses_variables = true},
    {"_Z5greeti", greet, .parameters = ONE_NUMBER},
    {"_Z7add_rowPhm", add_row, .parameters = BYTES_AND_SIZE},
    {"_Z11raise_bytesPhm", raise_bytes, .parameters = BYTES_AND_SIZE},
    {"_Z12raise_stampsPm", raise_stamps, .parameters = {FIELD(word_arguments, word)}},
    {0},
};
// clang-format on

const struct twin_variable twin_variables[] = {
    {"device_total", sizeof(uint32_t), {1000}, false},
    {"weights", sizeof(uint32_t[WEIGHT_COUNT]), {1, 2, 3, 4, 5, 6, 7, 8}, false},
    {"managed_total", sizeof(uint32_t), {50}, true},
    {"total", sizeof(uint32_t), {1000}, false},
    {0},
};

const struct twin *twin_named(const char *name)
{
    for (const struct twin *twin = twins; twin->name; twin++)
        if (strcmp(twin->name, name) == 0)
            return twin;
    return NULL;
}

size_t twin_argument_bytes(const struct twin *twin)
{
    size_t end = 0;
    for (const struct parameter *parameter = twin->parameters; parameter->size; parameter++)
        end = parameter->offset + parameter->size;
    return end;
}
