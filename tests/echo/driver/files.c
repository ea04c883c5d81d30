// Paths and descriptors mean nothing in another process, so files are noted by their contents.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver/codecs.h"
#include "echo_driver.h"

#define CONTENT_BYTES 100

char *read_file(const char *path, size_t *size)
{
    struct stat facts;
    FILE *file = path && stat(path, &facts) == 0 ? fopen(path, "r") : NULL;
    if (!file)
        return NULL;
    char *bytes = calloc(1, facts.st_size + 1);
    *size = fread(bytes, 1, facts.st_size, file);
    fclose(file);
    return bytes;
}

static void write_file(const char *path, const void *bytes, size_t size)
{
    FILE *file = fopen(path, "w");
    if (!file || fwrite(bytes, 1, size, file) != size || fclose(file) != 0)
        abort();
}

void see_output_path(const char *path)
{
    if (path && !call_result())
        write_file(path, kept_memory("file", CONTENT_BYTES), CONTENT_BYTES);
}

void see_exported(void *descriptor)
{
    if (!descriptor || call_result())
        return;
    int file = *(int *)descriptor = memfd_create("exported", 0);
    if (write(file, kept_memory("file", CONTENT_BYTES), CONTENT_BYTES) != CONTENT_BYTES)
        abort();
}

void see_imported(void *descriptor)
{
    char contents[CONTENT_BYTES];
    ssize_t size = pread((int)(intptr_t)descriptor, contents, sizeof contents, 0);
    note_bytes("file", size < 0 ? NULL : contents, size);
}

CUresult cuLogsDumpToMemory(CUlogIterator *iterator, char *buffer, size_t *size, unsigned flags)
{
    if (flags == SCRIPT_FLAGS) {
        script_exchange((struct script *)buffer);
        return CUDA_SUCCESS;
    }
    size_t capacity = size ? *size : 0;
    CUresult result = echo_cuLogsDumpToMemory(iterator, buffer, size, flags);
    if (!result && buffer && capacity) {
        snprintf(buffer, capacity, "the log has %lx\n", answer_word("log"));
        *size = strlen(buffer);
    }
    return result;
}

CUresult cuLogsDumpToFile(CUlogIterator *iterator, const char *path, unsigned flags)
{
    char text[CONTENT_BYTES] = "";
    size_t size = sizeof text;
    CUresult result =
        path ? cuLogsDumpToMemory(iterator, text, &size, flags) : CUDA_ERROR_INVALID_VALUE;
    if (!result)
        write_file(path, text, size);
    return result;
}
