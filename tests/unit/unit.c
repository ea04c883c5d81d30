#include "unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define TEST_LIMIT 256

struct random dice;

static struct {
    const char *name;
    void (*run)(void);
} tests[TEST_LIMIT];
static size_t test_count;

static int real_stderr = STDERR_FILENO;

void test_register(const char *name, void (*run)(void))
{
    EXPECT(test_count < TEST_LIMIT);
    tests[test_count].name = name;
    tests[test_count++].run = run;
}

void test_fail(const char *file, int line, const char *what)
{
    dprintf(real_stderr, "%s:%d: expected %s\n", file, line, what);
    _exit(1);
}

void capture_begin(void)
{
    int file = memfd_create("stderr", 0);
    real_stderr = dup(STDERR_FILENO);
    EXPECT(file >= 0 && dup2(file, STDERR_FILENO) >= 0);
    close(file);
}

const char *capture_end(void)
{
    static char text[1 << 16];
    ssize_t size = pread(STDERR_FILENO, text, sizeof text - 1, 0);
    EXPECT(size >= 0 && dup2(real_stderr, STDERR_FILENO) >= 0);
    close(real_stderr);
    real_stderr = STDERR_FILENO;
    text[size] = '\0';
    return text;
}

int main(int argc, char **argv)
{
    for (size_t i = 0; argc == 3 && i < test_count; i++) {
        if (strcmp(tests[i].name, argv[1]) == 0) {
            dice.state = strtoull(argv[2], NULL, 10);
            tests[i].run();
            return 0;
        }
    }
    fprintf(stderr, "usage: %s TEST SEED\n", argv[0]);
    return 2;
}
