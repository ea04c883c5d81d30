// Files and descriptors as arguments.
#include <sys/mman.h>
#include <unistd.h>

#include "caller/makers.h"

// A fixed number keeps the path the same in every run. It names nothing in the worker.
#define FILE_NUMBER 100
#define FILE_PATH "/proc/self/fd/100"
#define CONTENT_BYTES 200

const char *make_file(const void *contents, size_t size)
{
    int file = memfd_create("echo", 0);
    CHECK(write(file, contents, size) == (ssize_t)size && dup2(file, FILE_NUMBER) == FILE_NUMBER);
    close(file);
    return FILE_PATH;
}

// It has more in it than the driver will write.
const char *make_output_path(void)
{
    return make_file(new_buffer("old", CONTENT_BYTES), CONTENT_BYTES);
}

static void show_contents(int file)
{
    char contents[CONTENT_BYTES];
    ssize_t size = pread(file, contents, sizeof contents, 0);
    CHECK(size > 0);
    show_bytes("file", contents, size);
}

void show_output_file(void)
{
    show_contents(FILE_NUMBER);
}

void *make_exported(void)
{
    return NEW(int);
}

void show_exported(void *descriptor)
{
    show_contents(*(int *)descriptor);
    close(*(int *)descriptor);
    restore(descriptor, sizeof(int));
}

void *make_imported(void)
{
    make_output_path();
    return (void *)FILE_NUMBER;
}
