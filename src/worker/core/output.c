#include "worker/core/output.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "worker/core/driver.h"
#include "worker/core/status.h"

struct piece {
    struct piece *next;
    int descriptor;
    size_t size;
    size_t taken;
    char text[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct piece *oldest;
static struct piece **end = &oldest;

static ssize_t collect(void *descriptor, const char *text, size_t size)
{
    struct piece *piece = malloc(sizeof *piece + size);
    if (!piece)
        return 0;
    *piece = (struct piece){.descriptor = (int)(intptr_t)descriptor, .size = size};
    memcpy(piece->text, text, size);
    pthread_mutex_lock(&lock);
    *end = piece;
    end = &piece->next;
    status->has_output = true;
    pthread_mutex_unlock(&lock);
    return (ssize_t)size;
}

static void replace(FILE **stream, intptr_t descriptor)
{
    FILE *collector =
        fopencookie((void *)descriptor, "w", (cookie_io_functions_t){.write = collect});
    if (!collector)
        return;
    setvbuf(collector, NULL, _IONBF, 0);
    *stream = collector;
}

void output_capture(void)
{
    replace(&stdout, STDOUT_FILENO);
    replace(&stderr, STDERR_FILENO);
}

CUresult worker_cvTakeOutput(int *descriptor, char *text, size_t capacity, size_t *size)
{
    if (!descriptor || !text || !size)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    *descriptor = oldest ? oldest->descriptor : 0;
    for (*size = 0; oldest && oldest->descriptor == *descriptor && *size < capacity;) {
        struct piece *piece = oldest;
        size_t part = min_u64(piece->size - piece->taken, capacity - *size);
        memcpy(text + *size, piece->text + piece->taken, part);
        *size += part;
        piece->taken += part;
        if (piece->taken == piece->size) {
            oldest = piece->next;
            free(piece);
        }
    }
    if (!oldest)
        end = &oldest;
    // Cleared only by a call that finds nothing, so other threads see it until all is printed.
    if (!*size)
        status->has_output = false;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}
