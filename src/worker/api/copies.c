#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "protocol/shapes.h"
#include "worker/core/driver.h"
#include "worker/core/files.h"
#include "worker/objects/lifetimes.h"

static CUresult copy_now(const struct linear_copy *c)
{
    switch (c->kind) {
    case COPY_ANY:
        return driver->cuMemcpy(c->to, c->from, c->size);
    case COPY_HOST_TO_DEVICE:
        return driver->cuMemcpyHtoD_v2(c->to, (void *)c->from, c->size);
    case COPY_DEVICE_TO_HOST:
        return driver->cuMemcpyDtoH_v2((void *)c->to, c->from, c->size);
    case COPY_DEVICE_TO_DEVICE:
        return driver->cuMemcpyDtoD_v2(c->to, c->from, c->size);
    case COPY_PEER:
        return driver->cuMemcpyPeer(c->to, (CUcontext)c->to_owner, c->from,
                                    (CUcontext)c->from_owner, c->size);
    case COPY_HOST_TO_ARRAY:
        return driver->cuMemcpyHtoA_v2((CUarray)c->to_owner, c->to, (void *)c->from, c->size);
    case COPY_ARRAY_TO_HOST:
        return driver->cuMemcpyAtoH_v2((void *)c->to, (CUarray)c->from_owner, c->from, c->size);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

static CUresult copy_in_stream(const struct linear_copy *c, CUstream stream)
{
    switch (c->kind) {
    case COPY_ANY:
        return driver->cuMemcpyAsync(c->to, c->from, c->size, stream);
    case COPY_HOST_TO_DEVICE:
        return driver->cuMemcpyHtoDAsync_v2(c->to, (void *)c->from, c->size, stream);
    case COPY_DEVICE_TO_HOST:
        return driver->cuMemcpyDtoHAsync_v2((void *)c->to, c->from, c->size, stream);
    case COPY_DEVICE_TO_DEVICE:
        return driver->cuMemcpyDtoDAsync_v2(c->to, c->from, c->size, stream);
    case COPY_PEER:
        return driver->cuMemcpyPeerAsync(c->to, (CUcontext)c->to_owner, c->from,
                                         (CUcontext)c->from_owner, c->size, stream);
    case COPY_HOST_TO_ARRAY:
        return driver->cuMemcpyHtoAAsync_v2((CUarray)c->to_owner, c->to, (void *)c->from, c->size,
                                            stream);
    case COPY_ARRAY_TO_HOST:
        return driver->cuMemcpyAtoHAsync_v2((void *)c->to, (CUarray)c->from_owner, c->from, c->size,
                                            stream);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

// A graph would outlive them.
static CUresult lend_buffers(const void *upload, void *download, size_t size, bool async,
                             CUstream stream)
{
    serving.buffers[0] = (struct span){(uintptr_t)upload, upload ? size : 0};
    serving.buffers[1] = (struct span){(uintptr_t)download, download ? size : 0};
    return async && (upload || download) && stream_is_capturing(stream) ? CUDA_ERROR_INVALID_VALUE
                                                                        : CUDA_SUCCESS;
}

// The message is pageable memory to the driver, which is done with such memory when it returns.
CUresult worker_cvCopy(struct linear_copy copy, CUstream stream, const void *upload, void *download)
{
    copy.to += copy.to_shift;
    copy.from += copy.from_shift;
    if (upload)
        copy.from = (uintptr_t)upload;
    if (download)
        copy.to = (uintptr_t)download;
    CUresult result = lend_buffers(upload, download, copy.size, copy.async, stream);
    if (!result)
        result = copy.async ? copy_in_stream(&copy, stream) : copy_now(&copy);
    lend_buffers(NULL, NULL, 0, false, NULL);
    return !result && copy.then_synchronize ? driver->cuStreamSynchronize(stream) : result;
}

static CUresult copy_box(const struct box_copy *copy, CUstream stream)
{
    const CUDA_MEMCPY2D flat = {COPY_2D_FIELDS(&copy->box)};
    const CUDA_MEMCPY3D deep = {COPY_3D_FIELDS(&copy->box)};
    switch (copy->kind) {
    case COPY_2D:
        return copy->async ? driver->cuMemcpy2DAsync_v2(&flat, stream)
                           : driver->cuMemcpy2D_v2(&flat);
    case COPY_2D_UNALIGNED:
        return driver->cuMemcpy2DUnaligned_v2(&flat);
    case COPY_3D:
        return copy->async ? driver->cuMemcpy3DAsync_v2(&deep, stream)
                           : driver->cuMemcpy3D_v2(&deep);
    case COPY_3D_PEER:
        return copy->async ? driver->cuMemcpy3DPeerAsync(&copy->box, stream)
                           : driver->cuMemcpy3DPeer(&copy->box);
    default:
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult worker_cvCopyBox(struct box_copy copy, CUstream stream, const void *upload, void *download,
                          size_t packed_size)
{
    CUDA_MEMCPY3D_PEER *box = &copy.box;
    if (copy.kind == COPY_2D || copy.kind == COPY_2D_UNALIGNED)
        box->Depth = 1;
    if ((upload || download) &&
        packed_size != mul_sat(mul_sat(box->WidthInBytes, box->Height), box->Depth))
        return CUDA_ERROR_INVALID_VALUE;
    if (upload) {
        box->srcHost = upload;
        box->srcDevice = (uintptr_t)upload;
        box->srcXInBytes = box->srcY = box->srcZ = 0;
        box->srcPitch = box->WidthInBytes;
        box->srcHeight = box->Height;
    }
    if (download) {
        box->dstHost = download;
        box->dstDevice = (uintptr_t)download;
        box->dstXInBytes = box->dstY = box->dstZ = 0;
        box->dstPitch = box->WidthInBytes;
        box->dstHeight = box->Height;
    }
    CUresult result = lend_buffers(upload, download, packed_size, copy.async, stream);
    if (!result)
        result = copy_box(&copy, stream);
    lend_buffers(NULL, NULL, 0, false, NULL);
    return result;
}

CUresult worker_cvUploadFile(CUdeviceptr to, file_id file, size_t size, CUstream stream, int waits)
{
    (void)waits;
    struct stat facts;
    int descriptor = file_take(file);
    if (descriptor < 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    void *bytes = fstat(descriptor, &facts) == 0 && (size_t)facts.st_size == size
                      ? mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, descriptor, 0)
                      : MAP_FAILED;
    close(descriptor);
    if (bytes == MAP_FAILED)
        return CUDA_ERROR_INVALID_VALUE;
    struct linear_copy copy = {.kind = COPY_HOST_TO_DEVICE, .async = true, .to = to, .size = size};
    CUresult result = worker_cvCopy(copy, stream, bytes, NULL);
    munmap(bytes, size);
    return result;
}
