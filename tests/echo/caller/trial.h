// One call of the driver: its seeded arguments, and the lines of the transcript that it makes.
#pragma once
#include <stdio.h>

#include "random.h"
#include "script.h"

#define NONE_OMITTED (-1)

enum notes_shown {
    NOTES_WHOLE,
    NOTES_PRESENCE,
    NOTES_NONE
};

extern struct trial {
    unsigned round; // chooses lengths, and the form of each argument that has several
    int omitted;    // which of the call's pointers is null
    enum notes_shown notes;
    struct script script;
    struct random random;
    unsigned counts_made;
} trial;

// Makes a context current. Every trial runs in it.
void trials_start(void);

// Frees the last trial's buffers, and seeds the next.
void trial_begin(const char *symbol, const char *watched, unsigned round, CUresult result);

// These go just before and just after the call.
void trial_arm(void);
void trial_finish(CUresult result);

// For hand-written cases. The tests find the symbols that cases cover by these two macros.
#define TRY(symbol, ...)                                                                           \
    (printf("try %s\n", #symbol), trial_arm(), trial_finish(symbol(__VA_ARGS__)))
#define EXPECT(result, symbol, ...) CHECK(symbol(__VA_ARGS__) == (result))

#define CHECK(condition) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, #condition))
_Noreturn void check_failed(const char *file, int line, const char *condition);

// Seeded bytes between guards. trial_finish() prints those that changed.
void *new_buffer(const char *name, size_t size);
#define NEW(type) ((type *)new_buffer(#type, sizeof(type)))

#define SEED(value) random_fill(&trial.random, &(value), sizeof(value))
uint64_t seed_below(uint64_t limit);
size_t seed_count(void);
size_t seed_size(void);
unsigned seed_extent(void);
void *seed_pointer(void);
CUdevice seed_device(void);
CUdeviceptr seed_address(void);
CUfunction seed_function(void);
CUstream seed_stream(void);
const char *seed_string(void);

void show_bytes(const char *name, const void *bytes, size_t size);

// An output that holds an address differs between runs. These show what it points to, and put the
// old value back.
void show_kept(const char *name, void *pointer_output, size_t size);
void show_name(const char **output);
void restore(void *output, size_t size);
