#include "worker/policy/suspend/releases.h"

#include <stdio.h>
#include <stdlib.h>

#include "protocol/account_suspension.h"
#include "worker/policy/suspend/blockers.h"

#define RELEASE_LIMIT (1 << 20) // one more resumes the worker
#define ARGUMENT_BYTES 32

struct release {
    struct release *next;
    struct request_header header;
    size_t size;
    alignas(uint64_t) uint8_t arguments[ARGUMENT_BYTES];
};

// A primary context as the releases so far would have left it.
struct primary {
    unsigned references;
    unsigned flags;
    int active;
    bool known;
};

call_handler *const *release_handlers;

static struct release *oldest;
static struct release **end = &oldest;
static size_t count;
static bool has_ended_primary;
static struct primary primaries[SUSPENSION_GPU_LIMIT];

void releases_prepare(void)
{
    for (CUdevice device = 0; device < SUSPENSION_GPU_LIMIT; device++) {
        struct primary *primary = &primaries[device];
        *primary = (struct primary){.references = primary_context_references(device)};
        primary->known = primary->references && !native_driver->cuDevicePrimaryCtxGetState(
                                                    device, &primary->flags, &primary->active);
    }
}

static bool postpone(const struct request_header *header, const struct reader *in)
{
    size_t size = (size_t)(in->end - in->at);
    struct release *release =
        size <= ARGUMENT_BYTES && count < RELEASE_LIMIT ? malloc(sizeof *release) : NULL;
    if (!release)
        return false;
    *release = (struct release){.header = *header, .size = size};
    memcpy(release->arguments, in->at, size);
    *end = release;
    end = &release->next;
    count++;
    return true;
}

// The one that the call's first argument names, if its state is known.
static struct primary *primary_named(struct reader in)
{
    CUdevice device;
    take_value(&in, &device, sizeof device);
    bool known =
        !in.failed && device >= 0 && device < SUSPENSION_GPU_LIMIT && primaries[device].known;
    return known ? &primaries[device] : NULL;
}

static bool let_go_of_primary(const struct request_header *header, const struct reader *in,
                              bool resets)
{
    struct primary *primary = primary_named(*in);
    if (!primary || !primary->references || !postpone(header, in))
        return false;
    if (resets || --primary->references == 0) {
        primary->active = 0;
        has_ended_primary = true;
    }
    return true;
}

static CUresult recall_state(CUdevice device, unsigned *flags, int *active)
{
    if (!flags || !active)
        return CUDA_ERROR_INVALID_VALUE;
    *flags = primaries[device].flags;
    *active = primaries[device].active;
    return CUDA_SUCCESS;
}

static CUresult serve_from_memory(unsigned call, struct request *request)
{
    static const struct driver stand_in = {.cuDevicePrimaryCtxGetState = recall_state};
    const struct driver *real = driver;
    driver = &stand_in;
    CUresult result = release_handlers[call](request);
    driver = real;
    return result;
}

bool releases_answer(const struct request_header *header, struct request *request, CUresult *result)
{
    *result = CUDA_SUCCESS;
    switch (header->call) {
    case CALL_cuArrayDestroy:
    case CALL_cuCtxDestroy_v2:
    case CALL_cuEventDestroy_v2:
    case CALL_cuGraphDestroy:
    case CALL_cuGraphExecDestroy:
    case CALL_cuLibraryUnload:
    case CALL_cuMemAddressFree:
    case CALL_cuMemFree_v2:
    case CALL_cuMemHostUnregister:
    case CALL_cuMemPoolDestroy:
    case CALL_cuMemRelease:
    case CALL_cuMemUnmap:
    case CALL_cuMipmappedArrayDestroy:
    case CALL_cuModuleUnload:
    case CALL_cuStreamDestroy_v2:
    case CALL_cuSurfObjectDestroy:
    case CALL_cuTexObjectDestroy:
    case CALL_cvFreeSpare:
    case CALL_cvUnmapHost:
        return postpone(header, &request->in);
    case CALL_cuDevicePrimaryCtxRelease:
    case CALL_cuDevicePrimaryCtxRelease_v2:
        return let_go_of_primary(header, &request->in, false);
    case CALL_cuDevicePrimaryCtxReset:
    case CALL_cuDevicePrimaryCtxReset_v2:
        return let_go_of_primary(header, &request->in, true);
    case CALL_cuDevicePrimaryCtxGetState: // the client asks after each of those
        if (!primary_named(request->in))
            return false;
        *result = serve_from_memory(header->call, request);
        return true;
    case CALL_cuEventQuery: // no work is left
    case CALL_cuStreamQuery:
    case CALL_cuCtxSynchronize:
    case CALL_cvDrain:
        return header->context && !has_ended_primary;
    case CALL_cvTakeOutput:
        *result = serve_from_memory(header->call, request);
        return true;
    default:
        return false;
    }
}

static CUresult make(struct release *release)
{
    static struct request request;
    request_init(&request);
    request.in = (struct reader){release->arguments, release->arguments + release->size, false};
    CUresult result = context_enter((CUcontext)release->header.context);
    if (!result)
        result = release_handlers[release->header.call](&request);
    request_reset(&request);
    return result;
}

void releases_catch_up(void)
{
    for (struct release *release; (release = oldest); free(release)) {
        oldest = release->next;
        CUresult result = make(release);
        if (result) // this stream leads to the client's
            fprintf(stderr, "culvert: %s, put off while the program was suspended, gave error %d\n",
                    call_traits[release->header.call].name, result);
    }
    end = &oldest;
    count = 0;
    has_ended_primary = false;
    context_enter(NULL);
}
