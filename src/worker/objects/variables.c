#include "worker/objects/variables.h"

#include <pthread.h>
#include <stdlib.h>

#include "coherence/changes.h"
#include "worker/core/address_space.h"
#include "worker/core/driver.h"

struct variable {
    struct variable *next;
    struct span bytes;
    uint64_t owner;
    CUcontext context;
    uint64_t start; // of the block that it starts in, for which the next two stand
    uint8_t *alias;
    uint8_t baseline[];
};

_Atomic size_t variable_count;

// A pause is a count and not a held lock, since the call it covers may wait for a host function.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct variable *variables;
static unsigned pauses;

static void exchange(bool from_program)
{
    pthread_mutex_lock(&lock);
    for (struct variable *at = variables; at && !pauses; at = at->next) {
        uint8_t *copies[] = {(uint8_t *)at->start, at->alias};
        changes_copy((struct replica){at->start, copies[from_program], at->baseline},
                     copies[!from_program], at->bytes);
    }
    pthread_mutex_unlock(&lock);
}

void variables_push(void)
{
    exchange(true);
}

void variables_pull(void)
{
    exchange(false);
}

void variables_pause(int change)
{
    pthread_mutex_lock(&lock);
    pauses += change;
    pthread_mutex_unlock(&lock);
}

void variables_drop(uint64_t ended)
{
    pthread_mutex_lock(&lock);
    for (struct variable **link = &variables; *link;) {
        struct variable *variable = *link;
        if (variable->owner == ended || (uintptr_t)variable->context == ended) {
            *link = variable->next;
            variable_count--;
            free(variable);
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

// Needs the lock.
static CUresult add(struct span bytes, uint8_t *alias, uint64_t owner)
{
    for (const struct variable *at = variables; at; at = at->next)
        if (spans_overlap(at->bytes, bytes))
            return CUDA_SUCCESS;
    size_t lead = bytes.start % CHANGE_BYTES;
    struct variable *variable =
        calloc(1, sizeof *variable + round_up(lead + bytes.size, CHANGE_BYTES));
    if (!variable)
        return CUDA_ERROR_OUT_OF_MEMORY;
    *variable = (struct variable){variables, bytes, owner, NULL, bytes.start - lead, alias - lead};
    memcpy(variable->baseline + lead, (void *)bytes.start, bytes.size);
    memcpy(alias, variable->baseline + lead, bytes.size);
    driver->cuCtxGetCurrent(&variable->context);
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
        worker_cvIsManaged(variable + min_u64(done, size - 1), &managed);
    }
    return managed;
}

CUresult worker_cvMirrorVariable(struct span variable, uint64_t alias, uint64_t owner)
{
    if ((alias - variable.start) % PAGE_BYTES ||
        !address_space_is_clients((struct span){alias, variable.size}) ||
        !is_all_managed(variable.start, variable.size))
        return CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    CUresult result = add(variable, (uint8_t *)alias, owner);
    pthread_mutex_unlock(&lock);
    return result;
}
