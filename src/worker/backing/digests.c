// The digest is NH, the hash of UMAC (RFC 4418), four times over with its key shifted. The key is
// random and no program sees it, so two different frames agree with a chance of at most 2^-128.
#include "worker/backing/digests.h"

#include <stdlib.h>
#include <sys/random.h>

#define UNIT_BYTES 16 // what a thread takes at a time
#define KEY_BYTES (FRAME_BYTES + DIGEST_WORDS * UNIT_BYTES)
#define BLOCKS_PER_FRAME 32
#define BLOCK_THREADS 256
#define GRID_HEIGHT_LIMIT 65535

#define EACH_SUM(step) step(0, 0, 0) step(1, 16, 8) step(2, 32, 16) step(3, 48, 24)
#define START(n, shift, place) "mov.u64 sum" #n ", 0;\n"
#define MIX(n, shift, place)                                                                       \
    "ld.global.v4.u32 {k0, k1, k2, k3}, [at + " #shift "];\n"                                      \
    "add.u32 k0, k0, m0; add.u32 k1, k1, m1; add.u32 k2, k2, m2; add.u32 k3, k3, m3;\n"            \
    "mad.wide.u32 sum" #n ", k0, k1, sum" #n "; mad.wide.u32 sum" #n ", k2, k3, sum" #n ";\n"
#define GATHER(n, shift, place)                                                                    \
    "mov.b64 {k0, k1}, sum" #n ";\n"                                                               \
    "shfl.sync.bfly.b32 k2, k0, distance, 31, -1; shfl.sync.bfly.b32 k3, k1, distance, 31, -1;\n"  \
    "mov.b64 at, {k2, k3}; add.u64 sum" #n ", sum" #n ", at;\n"
#define REPORT(n, shift, place) "@more red.global.add.u64 [at + " #place "], sum" #n ";\n"

// clang-format off
static const char code[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry digest_frames(.param .u64 frames, .param .u64 key, .param .u64 digests) {\n"
    ".reg .u64 sum<4>, data, secret, offset, stride, at;\n"
    ".reg .u32 m<4>, k<4>, frame, distance;\n"
    ".reg .pred more;\n"
    "mov.u32 frame, %ctaid.y; mov.u32 k0, %ctaid.x; mov.u32 k1, %ntid.x; mov.u32 k2, %tid.x;\n"
    "mad.lo.u32 k0, k0, k1, k2; mul.wide.u32 offset, k0, 16;\n"
    "mov.u32 k0, %nctaid.x; mul.lo.u32 k0, k0, k1; mul.wide.u32 stride, k0, 16;\n"
    "ld.param.u64 data, [frames]; mad.wide.u32 data, frame, 2097152, data;\n"
    "ld.param.u64 secret, [key];\n"
    EACH_SUM(START)
    "next_unit:\n"
    "add.u64 at, data, offset; ld.global.v4.u32 {m0, m1, m2, m3}, [at];\n"
    "add.u64 at, secret, offset;\n"
    EACH_SUM(MIX)
    "add.u64 offset, offset, stride; setp.lt.u64 more, offset, 2097152; @more bra next_unit;\n"
    "mov.u32 distance, 16;\n"
    "next_lanes:\n"
    EACH_SUM(GATHER)
    "shr.u32 distance, distance, 1; setp.ne.u32 more, distance, 0; @more bra next_lanes;\n"
    "ld.param.u64 at, [digests]; mad.wide.u32 at, frame, 32, at;\n"
    "mov.u32 k0, %laneid; setp.eq.u32 more, k0, 0;\n"
    EACH_SUM(REPORT)
    "ret;\n}\n";
// clang-format on

static struct workspace {
    CUcontext context;
    CUdeviceptr memory; // the key, and then a digest for each frame of the GPU
    CUfunction kernel;  // null until the first use
} workspaces[SWAP_GPU_LIMIT];

static const char *own_key(void)
{
    static char *key;
    static size_t filled;
    if (!key)
        key = malloc(KEY_BYTES);
    for (ssize_t got;
         key && filled < KEY_BYTES && (got = getrandom(key + filled, KEY_BYTES - filled, 0)) > 0;)
        filled += (size_t)got;
    return filled == KEY_BYTES ? key : NULL;
}

void digests_prepare(CUdevice device)
{
    struct workspace *workspace = &workspaces[device];
    uint64_t frames = backing_gpu(device)->figures->size / FRAME_BYTES;
    CUdevice current;
    if (!workspace->context && !native_driver->cuCtxGetDevice(&current) && current == device &&
        !native_driver->cuMemAlloc_v2(&workspace->memory,
                                      KEY_BYTES + frames * sizeof(struct digest)))
        workspace->context = (CUcontext)objects_current_context().value;
}

void digests_forget_context(CUcontext context)
{
    for (struct workspace *at = workspaces; at < workspaces + SWAP_GPU_LIMIT; at++)
        if (at->context == context)
            *at = (struct workspace){0};
}

static CUresult launch_all(const struct workspace *workspace, const struct span *spans,
                           size_t count)
{
    CUresult result = CUDA_SUCCESS;
    CUdeviceptr key = workspace->memory;
    CUdeviceptr digests = key + KEY_BYTES;
    for (size_t i = 0; i < count; i++) {
        for (CUdeviceptr at = spans[i].start; !result && at < span_end(spans[i]);) {
            unsigned frames =
                (unsigned)min_u64((span_end(spans[i]) - at) / FRAME_BYTES, GRID_HEIGHT_LIMIT);
            result = native_driver->cuLaunchKernel(workspace->kernel, BLOCKS_PER_FRAME, frames, 1,
                                                   BLOCK_THREADS, 1, 1, 0, NULL,
                                                   (void *[]){&at, &key, &digests}, NULL);
            at += frames * FRAME_BYTES;
            digests += frames * sizeof(struct digest);
        }
    }
    return result;
}

// The key is written each time, since a stray kernel of the client's may have changed it.
struct digest *digests_make(CUdevice device, const struct span *spans, size_t count)
{
    const struct driver *cuda = native_driver;
    struct workspace *workspace = &workspaces[device];
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += spans[i].size / FRAME_BYTES * sizeof(struct digest);
    const char *key = size ? own_key() : NULL;
    digests_prepare(device);
    if (!key || !workspace->context || cuda->cuCtxPushCurrent_v2(workspace->context))
        return NULL;
    CUmodule module;
    if (!workspace->kernel && !cuda->cuModuleLoadData(&module, code))
        cuda->cuModuleGetFunction(&workspace->kernel, module, "digest_frames");
    struct digest *digests = workspace->kernel ? malloc(size) : NULL;
    if (digests && (cuda->cuMemcpyHtoD_v2(workspace->memory, key, KEY_BYTES) ||
                    cuda->cuMemsetD8_v2(workspace->memory + KEY_BYTES, 0, size) ||
                    launch_all(workspace, spans, count) ||
                    cuda->cuMemcpyDtoH_v2(digests, workspace->memory + KEY_BYTES, size))) {
        cuda->cuStreamSynchronize(NULL);
        free(digests);
        digests = NULL;
    }
    cuda->cuCtxPopCurrent_v2(&(CUcontext){0});
    return digests;
}
