#include "caller/trial.h"

#include <stdlib.h>

#include "caller/tap.h"

#define ARENA_BYTES MIB
#define GUARD_BYTES 64 // and the alignment of a tensor map
#define BUFFER_LIMIT 1024
#define DEVICE_LIMIT 200
#define EXTENT_LIMIT 0xffff
#define STRING_LIMIT 300

struct trial trial;

static CUcontext context;
static _Alignas(GUARD_BYTES) uint8_t arena[ARENA_BYTES];
static uint8_t before[ARENA_BYTES];
static size_t arena_used;
static struct {
    const char *name;
    size_t start;
    size_t size;
} buffers[BUFFER_LIMIT];
static size_t buffer_count;

void check_failed(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
    exit(EXIT_FAILURE);
}

static void exchange(struct script *script)
{
    EXPECT(CUDA_SUCCESS, cuLogsDumpToMemory, NULL, (char *)script, &(size_t){sizeof *script},
           SCRIPT_FLAGS);
}

void trials_start(void)
{
    EXPECT(CUDA_SUCCESS, cuInit, 0);
    EXPECT(CUDA_SUCCESS, cuCtxCreate_v2, &context, 0, 0);
}

void trial_begin(const char *symbol, const char *watched, unsigned round, CUresult result)
{
    trial = (struct trial){.round = round,
                           .omitted = NONE_OMITTED,
                           .script.result = result,
                           .random = {hash_bytes(round, symbol, strlen(symbol))}};
    snprintf(trial.script.watched, sizeof trial.script.watched, "%s", watched);
    arena_used = buffer_count = 0;
    new_buffer("start", 0);
    EXPECT(CUDA_SUCCESS, cuCtxSetCurrent, context);
    CUstreamCaptureMode mode = round % (CU_STREAM_CAPTURE_MODE_RELAXED + 1);
    EXPECT(CUDA_SUCCESS, cuThreadExchangeStreamCaptureMode, &mode);
}

void trial_arm(void)
{
    memcpy(before, arena, arena_used);
    struct script script = trial.script;
    exchange(&script);
}

static void show_changes(size_t index)
{
    size_t start = buffers[index].start;
    size_t end = start + buffers[index].size;
    size_t count = 0;
    uint64_t hash = 0;
    for (size_t at = start; at < end; at++) {
        if (arena[at] != before[at]) {
            hash = hash_word(hash, (at - start) << 8 | arena[at]);
            count++;
        }
    }
    if (count)
        printf("  %s: %zu bytes changed, %lx\n", buffers[index].name, count, hash);
    CHECK(memcmp(arena + end, before + end, round_up(end, GUARD_BYTES) - end + GUARD_BYTES) == 0);
}

void trial_finish(CUresult result)
{
    struct script script = {0};
    exchange(&script);
    tap_requests();
    if (trial.notes == NOTES_WHOLE)
        fputs(script.notes, stdout);
    else if (trial.notes == NOTES_PRESENCE && script.notes[0])
        puts("  driver: reached");
    printf("  result: %d\n", result);
    for (size_t i = 0; i < buffer_count; i++)
        show_changes(i);
}

void *new_buffer(const char *name, size_t size)
{
    size_t start = arena_used;
    arena_used += round_up(size, GUARD_BYTES) + GUARD_BYTES;
    CHECK(arena_used <= ARENA_BYTES && buffer_count < BUFFER_LIMIT);
    random_fill(&trial.random, arena + start, arena_used - start);
    buffers[buffer_count].name = name;
    buffers[buffer_count].start = start;
    buffers[buffer_count++].size = size;
    return arena + start;
}

uint64_t seed_below(uint64_t limit)
{
    return random_below(&trial.random, limit);
}

// The lengths of one call differ, so that one cannot stand in for another. The largest outgrows
// the space that a message and a request start with.
size_t seed_count(void)
{
    static const size_t counts[] = {3, 1, 0, 5, 700};
    size_t count = counts[trial.round % COUNT_OF(counts)];
    return count ? count + trial.counts_made++ : 0;
}

size_t seed_size(void)
{
    return seed_below(SIZE_LIMIT);
}

unsigned seed_extent(void)
{
    return 1 + seed_below(EXTENT_LIMIT);
}

void *seed_pointer(void)
{
    return (void *)random_word(&trial.random);
}

CUdevice seed_device(void)
{
    return (CUdevice)seed_below(DEVICE_LIMIT);
}

CUdeviceptr seed_address(void)
{
    return GIVEN_ADDRESSES + seed_below(ADDRESS_SPREAD);
}

CUfunction seed_function(void)
{
    static const size_t counts[] = {4, 0, 8, 70, 200};
    return (CUfunction)(round_down(random_word(&trial.random), PARAMETER_LIMIT) +
                        counts[trial.round % COUNT_OF(counts)]);
}

// Only a stream that the client knows, such as the default one, lets it defer a call.
CUstream seed_stream(void)
{
    return trial.round % 2 ? NULL : seed_pointer();
}

const char *seed_string(void)
{
    size_t length = trial.round == 2 ? 0 : seed_below(STRING_LIMIT);
    char *text = new_buffer("string", length + 1);
    for (size_t i = 0; i < length; i++)
        text[i] |= 1;
    text[length] = '\0';
    return text;
}

void show_bytes(const char *name, const void *bytes, size_t size)
{
    printf("  %s[%zu]: %lx\n", name, size, bytes ? hash_bytes(1, bytes, size) : 0);
}

void restore(void *output, size_t size)
{
    memcpy(output, before + ((uint8_t *)output - arena), size);
}

void show_kept(const char *name, void *pointer_output, size_t size)
{
    if (!pointer_output)
        return;
    show_bytes(name, *(void **)pointer_output, size);
    restore(pointer_output, sizeof(void *));
}

void show_name(const char **output)
{
    show_kept("name", output, output ? strlen(*output) : 0);
}
