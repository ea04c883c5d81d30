#include "worker/variables.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "mirror/mirror.h"
#include "wire/shared_file.h"
#include "worker/driver.h"
#include "worker/files.h"

struct variable {
    struct variable *next;
    struct mirror mirror; // near is the driver's memory, far the client's
    uint64_t owner;
    CUcontext context;
};

_Atomic size_t variable_count;

// A pause is a count and not a held lock, since the call it covers may wait for a host function.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct variable *variables;
static unsigned pauses;

static void carry_all(bool (*carry)(struct mirror *))
{
    pthread_mutex_lock(&lock);
    for (struct variable *at = variables; at && !pauses; at = at->next)
        carry(&at->mirror);
    pthread_mutex_unlock(&lock);
}

void variables_push(void)
{
    carry_all(mirror_pull);
}

void variables_pull(void)
{
    carry_all(mirror_push);
}

static void release(struct variable *variable)
{
    struct span view = pages_of((uintptr_t)variable->mirror.far, variable->mirror.size);
    munmap((void *)view.start, view.size);
    mirror_stop(&variable->mirror);
    free(variable);
}

void variables_pause(void)
{
    pthread_mutex_lock(&lock);
    pauses++;
    pthread_mutex_unlock(&lock);
}

void variables_resume(uint64_t ended)
{
    pthread_mutex_lock(&lock);
    pauses--;
    for (struct variable **link = &variables; ended && *link;) {
        struct variable *variable = *link;
        if (variable->owner == ended || (uintptr_t)variable->context == ended) {
            *link = variable->next;
            variable_count--;
            release(variable);
        } else {
            link = &variable->next;
        }
    }
    pthread_mutex_unlock(&lock);
}

CUresult worker_cvIsManaged(CUdeviceptr variable, int *managed)
{
    CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_IS_MANAGED;
    void *outputs[] = {managed};
    return driver->cuPointerGetAttributes(1, &attribute, outputs, variable);
}

static bool is_mirrored(CUdeviceptr address)
{
    const struct variable *at = variables;
    while (at && (uintptr_t)at->mirror.near != address)
        at = at->next;
    return at;
}

CUresult worker_cvIsMirrored(CUdeviceptr variable, int *mirrored)
{
    if (!mirrored)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    *mirrored = is_mirrored(variable);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

static CUresult add(int file, CUdeviceptr address, size_t size, uint64_t owner)
{
    if (is_mirrored(address))
        return CUDA_SUCCESS;
    struct span pages = pages_of(address, size);
    struct variable *variable = calloc(1, sizeof *variable);
    uint8_t *view = variable ? shared_file_map(file, pages.start, pages.size) : NULL;
    if (!view) {
        free(variable);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    variable->mirror = (struct mirror){(void *)address, view + (address - pages.start), NULL, size};
    if (!mirror_start(&variable->mirror)) {
        release(variable);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    driver->cuCtxGetCurrent(&variable->context);
    variable->owner = owner;
    variable->next = variables;
    variables = variable;
    variable_count++;
    return CUDA_SUCCESS;
}

// The worker itself reads and writes these bytes, and its own memory may lie between two variables.
static bool is_all_managed(CUdeviceptr variable, size_t size)
{
    int managed = size && variable + size > variable;
    for (uint64_t done = 0; managed && done < size - 1 + PAGE_BYTES; done += PAGE_BYTES) {
        managed = 0;
        worker_cvIsManaged(variable + smaller(done, size - 1), &managed);
    }
    return managed;
}

CUresult worker_cvMirrorVariable(file_token file, CUdeviceptr variable, size_t size, uint64_t owner)
{
    int descriptor = file_take(file);
    if (descriptor < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    bool managed = is_all_managed(variable, size);
    pthread_mutex_lock(&lock);
    CUresult result = managed ? add(descriptor, variable, size, owner) : CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_unlock(&lock);
    close(descriptor);
    return result;
}
