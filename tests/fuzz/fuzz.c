// With FUZZ_WRITE_SEEDS in its environment, a fuzzer first writes its seeds to that folder.
#include "fuzz.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static const char *seed_folder;
static FILE *seed;

void input_take(struct input *input, void *value, size_t size)
{
    size_t present = min_u64(size, input->size);
    memset(value, 0, size);
    memcpy(value, input->bytes, present);
    input->bytes += present;
    input->size -= present;
}

uint8_t input_byte(struct input *input)
{
    uint8_t byte;
    input_take(input, &byte, sizeof byte);
    return byte;
}

struct input input_copy(struct input *input, size_t size)
{
    size = min_u64(size, input->size);
    uint8_t *bytes = malloc(size); // NOLINT(*.UnixAPI): the sanitizer gives even 0 bytes an address
    REQUIRE(bytes);
    input_take(input, bytes, size);
    return (struct input){bytes, size};
}

char *input_text(struct input input)
{
    char *text = strndup((const char *)input.bytes, input.size);
    REQUIRE(text);
    return text;
}

void seed_add(const void *bytes, size_t size)
{
    static unsigned count;
    if (!seed) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/seed-%04u", seed_folder, count++);
        seed = fopen(path, "we");
    }
    REQUIRE(seed && fwrite(bytes, 1, size, seed) == size);
}

void seed_add_byte(uint8_t byte)
{
    seed_add(&byte, sizeof byte);
}

void seed_end(void)
{
    REQUIRE(fclose(seed) == 0);
    seed = NULL;
}

void seed_text(uint8_t first, const char *text)
{
    seed_add_byte(first);
    seed_add(text, strlen(text));
    seed_end();
}

void fuzz_fail(const char *condition, const char *file, int line)
{
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    abort();
}

// NOLINTBEGIN(readability-identifier-naming,readability-non-const-parameter)
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc;
    (void)argv;
    setenv("CULVERT_LOG", "error", 0);
    fuzz_prepare();
    if ((seed_folder = getenv("FUZZ_WRITE_SEEDS")))
        fuzz_write_seeds();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    fuzz_try((struct input){bytes, size});
    return 0;
}
// NOLINTEND(readability-identifier-naming,readability-non-const-parameter)
