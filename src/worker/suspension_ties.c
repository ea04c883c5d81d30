#include "worker/suspension_ties.h"

#include <pthread.h>
#include <stdlib.h>

#include "worker/status.h"
#include "worker/suspension.h"
#include "worker/variables.h"

#define CREATED_CONTEXT OBSTACLE_NONE // the one kind of tie that hinders nothing

// A handle has as many ties as it takes calls to let go of it.
struct tie {
    struct tie *next;
    uint64_t handle;
    CUcontext context; // it ends with this one
};

static struct driver tables[2];
#define below (&tables[driver_is_per_thread])

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards the lists
static struct tie *ties[OBSTACLE_COUNT];
static _Atomic uint32_t kinds;   // a bit for each list that is not empty
static _Atomic uint32_t lasting; // a bit for each obstacle whose end cannot be known
static _Atomic unsigned references[SUSPENSION_GPU_LIMIT];
static atomic_bool has_had_green; // which holds a reference that nobody sees

CUresult tie_for_good(CUresult result, enum obstacle kind)
{
    if (!result)
        lasting |= 1U << kind;
    return result;
}

void tie_in(CUcontext context, enum obstacle kind, uint64_t handle)
{
    struct tie *tie = malloc(sizeof *tie);
    if (!tie) {
        tie_for_good(CUDA_SUCCESS, OBSTACLE_HOST_MEMORY);
        return;
    }
    pthread_mutex_lock(&lock);
    *tie = (struct tie){ties[kind], handle, context};
    ties[kind] = tie;
    kinds |= 1U << kind;
    pthread_mutex_unlock(&lock);
}

void tie_here(enum obstacle kind, uint64_t handle)
{
    CUcontext context = NULL;
    below->cuCtxGetCurrent(&context);
    tie_in(context, kind, handle);
}

// Cuts the first with this handle, or else all of this context. Returns whether there was any.
static bool cut(enum obstacle kind, uint64_t handle, CUcontext context)
{
    if (!(atomic_load_explicit(&kinds, memory_order_relaxed) & 1U << kind))
        return false;
    bool found = false;
    pthread_mutex_lock(&lock);
    for (struct tie **link = &ties[kind]; *link && (context || !found);) {
        struct tie *at = *link;
        if (context ? at->context == context : at->handle == handle) {
            *link = at->next;
            free(at);
            found = true;
        } else {
            link = &at->next;
        }
    }
    if (!ties[kind])
        kinds &= ~(1U << kind);
    pthread_mutex_unlock(&lock);
    return found;
}

bool tie_cut(enum obstacle kind, uint64_t handle)
{
    return cut(kind, handle, NULL);
}

bool tie_exists(enum obstacle kind, uint64_t handle)
{
    pthread_mutex_lock(&lock);
    const struct tie *at = ties[kind];
    while (at && at->handle != handle)
        at = at->next;
    pthread_mutex_unlock(&lock);
    return at;
}

static void cut_all_of(CUcontext context)
{
    for (int kind = 0; context && kind < OBSTACLE_COUNT; kind++)
        cut(kind, 0, context);
}

static bool is_active(CUdevice device)
{
    unsigned flags;
    int active = 0;
    return !below->cuDevicePrimaryCtxGetState(device, &flags, &active) && active;
}

static CUcontext primary_of(CUdevice device)
{
    CUcontext context = NULL;
    worker_cvPrimaryContext(&context, device);
    return context;
}

static CUresult retain_primary(CUcontext *context, CUdevice device)
{
    CUresult result = below->cuDevicePrimaryCtxRetain(context, device);
    if (!result && (unsigned)device < SUSPENSION_GPU_LIMIT)
        references[device]++;
    return result;
}

static CUresult note_let_go(CUresult result, CUdevice device, bool releases)
{
    if (!result && releases && (unsigned)device < SUSPENSION_GPU_LIMIT && references[device])
        references[device]--;
    if (!result && kinds && !is_active(device))
        cut_all_of(primary_of(device));
    return result;
}

static CUresult release_primary(CUdevice device)
{
    return note_let_go(below->cuDevicePrimaryCtxRelease(device), device, true);
}

static CUresult release_primary_v2(CUdevice device)
{
    return note_let_go(below->cuDevicePrimaryCtxRelease_v2(device), device, true);
}

static CUresult reset_primary(CUdevice device)
{
    return note_let_go(below->cuDevicePrimaryCtxReset(device), device, false);
}

static CUresult reset_primary_v2(CUdevice device)
{
    return note_let_go(below->cuDevicePrimaryCtxReset_v2(device), device, false);
}

static CUresult note_context(CUresult result, const CUcontext *context)
{
    if (!result)
        tie_in(*context, CREATED_CONTEXT, (uintptr_t)*context);
    return result;
}

static CUresult create_context(CUcontext *context, unsigned flags, CUdevice device)
{
    return note_context(below->cuCtxCreate(context, flags, device), context);
}

static CUresult create_context_v2(CUcontext *context, unsigned flags, CUdevice device)
{
    return note_context(below->cuCtxCreate_v2(context, flags, device), context);
}

static CUresult create_context_v3(CUcontext *context, CUexecAffinityParam *affinities, int count,
                                  unsigned flags, CUdevice device)
{
    return note_context(below->cuCtxCreate_v3(context, affinities, count, flags, device), context);
}

static CUresult create_context_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned flags,
                                  CUdevice device)
{
    return note_context(below->cuCtxCreate_v4(context, parameters, flags, device), context);
}

static CUresult create_green(CUgreenCtx *green, CUdevResourceDesc resources, CUdevice device,
                             unsigned flags)
{
    has_had_green = true;
    return below->cuGreenCtxCreate(green, resources, device, flags);
}

static CUresult attach_context(CUcontext *context, unsigned flags)
{
    CUresult result = below->cuCtxAttach(context, flags);
    return !result && tie_exists(CREATED_CONTEXT, (uintptr_t)*context)
               ? note_context(result, context)
               : result;
}

static CUresult detach_context(CUcontext context)
{
    CUresult result = below->cuCtxDetach(context);
    if (!result && tie_cut(CREATED_CONTEXT, (uintptr_t)context) &&
        !tie_exists(CREATED_CONTEXT, (uintptr_t)context))
        cut_all_of(context);
    return result;
}

// Another thread may get the address for a new context at once, so the ties go first.
static CUresult destroy_context(CUcontext context)
{
    bool created = tie_exists(CREATED_CONTEXT, (uintptr_t)context);
    if (created)
        cut_all_of(context);
    CUresult result = below->cuCtxDestroy_v2(context);
    if (result && created)
        tie_for_good(CUDA_SUCCESS, OBSTACLE_FAULT);
    return result;
}

void suspension_track(void)
{
    for (int variant = 0; variant < 2; variant++) {
        struct driver *table = driver_table(variant);
        tables[variant] = *table;
        table->cuDevicePrimaryCtxRetain = retain_primary;
        table->cuDevicePrimaryCtxRelease = release_primary;
        table->cuDevicePrimaryCtxRelease_v2 = release_primary_v2;
        table->cuDevicePrimaryCtxReset = reset_primary;
        table->cuDevicePrimaryCtxReset_v2 = reset_primary_v2;
        table->cuCtxCreate = create_context;
        table->cuCtxCreate_v2 = create_context_v2;
        table->cuCtxCreate_v3 = create_context_v3;
        table->cuCtxCreate_v4 = create_context_v4;
        table->cuGreenCtxCreate = create_green;
        table->cuCtxAttach = attach_context;
        table->cuCtxDetach = detach_context;
        table->cuCtxDestroy_v2 = destroy_context;
        obstacles_track(table, tables);
    }
}

const struct driver *ties_driver(void)
{
    return &tables[0];
}

enum obstacle ties_obstacle(void)
{
    uint32_t standing = (kinds | lasting) & ~(1U << CREATED_CONTEXT);
    if (status->faulted)
        return OBSTACLE_FAULT;
    if (standing)
        return __builtin_ctz(standing);
    return variables_exist() ? OBSTACLE_MANAGED : OBSTACLE_NONE;
}

CUcontext *ties_contexts(size_t *count)
{
    int devices = 0;
    below->cuDeviceGetCount(&devices);
    pthread_mutex_lock(&lock);
    size_t capacity = (size_t)devices + 1;
    for (const struct tie *at = ties[CREATED_CONTEXT]; at; at = at->next)
        capacity++;
    CUcontext *contexts = (CUcontext *)calloc(capacity, sizeof(CUcontext));
    *count = 0;
    for (const struct tie *at = ties[CREATED_CONTEXT]; contexts && at; at = at->next)
        contexts[(*count)++] = at->context;
    pthread_mutex_unlock(&lock);
    for (CUdevice device = 0; contexts && device < devices; device++)
        if (is_active(device))
            contexts[(*count)++] = primary_of(device);
    return contexts;
}

unsigned ties_primary_references(CUdevice device)
{
    return has_had_green ? 0 : references[device];
}
