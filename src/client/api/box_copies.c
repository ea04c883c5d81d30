// 2D and 3D copies. A pageable side travels in the message with its rows packed. A remote worker
// reaches any other host memory as its kernels do.
#include "client/api/box_copies.h"

#include <stdlib.h>

#include "client/api/copies.h"
#include "client/hostmem/remote.h"
#include "client/rpc/waits.h"
#include "protocol/shapes.h"

static size_t packed_size(const CUDA_MEMCPY3D_PEER *box)
{
    return mul_sat(mul_sat(box->WidthInBytes, box->Height), box->Depth);
}

// The driver sees only packed rows, so it cannot make this check.
static bool exceeds_pitch(const CUDA_MEMCPY3D_PEER *box, bool source)
{
    size_t pitch = source ? box->srcPitch : box->dstPitch;
    size_t height = source ? box->srcHeight : box->dstHeight;
    size_t right = (source ? box->srcXInBytes : box->dstXInBytes) + box->WidthInBytes;
    size_t bottom = (source ? box->srcY : box->dstY) + box->Height;
    return ((box->Height > 1 || box->Depth > 1) && pitch && pitch < right) ||
           (box->Depth > 1 && height && height < bottom);
}

static bool rows_are_packed(const CUDA_MEMCPY3D_PEER *box, const struct rows *rows)
{
    return (box->Height == 1 || rows->pitch == box->WidthInBytes) &&
           (box->Depth == 1 || rows->slice_pitch == box->WidthInBytes * box->Height);
}

static void move_rows(const CUDA_MEMCPY3D_PEER *box, const struct rows *rows, char *packed,
                      bool packs)
{
    for (size_t z = 0; z < box->Depth; z++) {
        for (size_t y = 0; y < box->Height; y++, packed += box->WidthInBytes) {
            char *row = (char *)(rows->first + z * rows->slice_pitch + y * rows->pitch);
            memcpy(packs ? packed : row, packs ? row : packed, box->WidthInBytes);
        }
    }
}

// A null `from` or `to` is a side that the worker reaches by itself.
static CUresult carry(const struct box_copy *copy, CUstream stream, const struct rows *from,
                      const struct rows *to)
{
    const CUDA_MEMCPY3D_PEER *box = &copy->box;
    size_t size = packed_size(box);
    bool packs = from && !rows_are_packed(box, from);
    bool unpacks = to && !rows_are_packed(box, to);
    char *packed = packs || unpacks ? malloc(size) : NULL;
    if ((packs || unpacks) && !packed)
        return CUDA_ERROR_OUT_OF_MEMORY;
    if (packs)
        move_rows(box, from, packed, true);
    const void *upload = packs ? packed : from ? (void *)from->first : NULL;
    void *download = unpacks ? packed : to ? (void *)to->first : NULL;
    CUresult result = rpc_cvCopyBox(*copy, stream, upload, download, size);
    if (!result && unpacks)
        move_rows(box, to, packed, false);
    free(packed);
    return result;
}

// Cuts the box into slabs of whole slices, or else bands of whole rows, that each fit a message.
static CUresult carry_in_parts(const struct box_copy *copy, CUstream stream,
                               const struct rows *from, const struct rows *to)
{
    const CUDA_MEMCPY3D_PEER *whole = &copy->box;
    size_t rows_each =
        min_u64(whole->Height, max_u64(1, CARRIED_BYTES_LIMIT / whole->WidthInBytes));
    size_t slices_each =
        max_u64(1, CARRIED_BYTES_LIMIT / mul_sat(whole->WidthInBytes, whole->Height));
    CUresult result = CUDA_SUCCESS;
    for (size_t z = 0; !result && z < whole->Depth; z += slices_each) {
        for (size_t y = 0; !result && y < whole->Height; y += rows_each) {
            struct box_copy part = *copy;
            part.box.Height = min_u64(rows_each, whole->Height - y);
            part.box.Depth = min_u64(slices_each, whole->Depth - z);
            part.box.srcY += y;
            part.box.dstY += y;
            part.box.srcZ += z;
            part.box.dstZ += z;
            struct rows sides[] = {from ? *from : (struct rows){0}, to ? *to : (struct rows){0}};
            for (size_t i = 0; i < COUNT_OF(sides); i++)
                sides[i].first += z * sides[i].slice_pitch + y * sides[i].pitch;
            result = carry(&part, stream, from ? &sides[0] : NULL, to ? &sides[1] : NULL);
        }
    }
    return result;
}

static void move_side(CUDA_MEMCPY3D_PEER *box, bool source, uint64_t base)
{
    if (source) {
        box->srcHost = (void *)base;
        box->srcDevice = base;
    } else {
        box->dstHost = (void *)base;
        box->dstDevice = base;
    }
}

CUresult box_prepare(CUDA_MEMCPY3D_PEER *box, struct loan **loans)
{
    CUresult result = CUDA_SUCCESS;
    for (int source = 0; source < 2 && !result && packed_size(box); source++) {
        struct rows rows = rows_of(box, source);
        struct allocation found;
        if (allocation_describe(rows.base, &found) && kind_is_host(found.kind)) {
            remote_expose_allocation(&found);
            if (found.device_start != found.span.start)
                move_side(box, source, found.device_start + (rows.base - found.span.start));
        } else if (loans && is_pageable(rows.base)) {
            result = loans_add(loans, (struct span){rows.first, rows.size});
        }
    }
    return result;
}

static CUresult send_box(struct box_copy copy, CUstream stream)
{
    struct rows from = rows_of(&copy.box, true);
    struct rows to = rows_of(&copy.box, false);
    bool uploads = is_pageable(from.base);
    bool downloads = is_pageable(to.base);
    if ((uploads && exceeds_pitch(&copy.box, true)) ||
        (downloads && exceeds_pitch(&copy.box, false)))
        return CUDA_ERROR_INVALID_VALUE;
    bool carries = (uploads || downloads) && !stream_is_capturing(stream);
    struct loan *loans = NULL;
    CUresult result = box_prepare(&copy.box, carries ? NULL : &loans);
    if (!result)
        result = carries
                     ? carry_in_parts(&copy, stream, uploads ? &from : NULL, downloads ? &to : NULL)
                     : rpc_cvCopyBox(copy, stream, NULL, NULL, 0);
    loans_end(&loans);
    return result;
}

// The runtime may give a managed side as device memory.
static uint64_t address_of(const CUDA_MEMCPY3D_PEER *box, bool source)
{
    bool is_device = (source ? box->srcMemoryType : box->dstMemoryType) == CU_MEMORYTYPE_DEVICE;
    return !is_device ? rows_of(box, source).base : source ? box->srcDevice : box->dstDevice;
}

CUresult copy_box(struct box_copy copy, CUstream stream)
{
    size_t size = packed_size(&copy.box);
    if (!connection_started() || !size)
        return rpc_cvCopyBox(copy, stream, NULL, NULL, 0);
    bool bounces = copy.async && copy_needs_bounce(address_of(&copy.box, false),
                                                   address_of(&copy.box, true), size, stream);
    CUdeviceptr buffer = bounces ? bounce_begin(size, stream) : 0;
    if (!buffer)
        return send_box(copy, stream);
    struct box_copy first = copy;
    first.box.dstMemoryType = copy.box.srcMemoryType = CU_MEMORYTYPE_DEVICE;
    first.box.dstDevice = copy.box.srcDevice = buffer;
    first.box.dstPitch = copy.box.srcPitch = copy.box.WidthInBytes;
    first.box.dstHeight = copy.box.srcHeight = copy.box.Height;
    first.box.dstXInBytes = first.box.dstY = first.box.dstZ = 0;
    copy.box.srcXInBytes = copy.box.srcY = copy.box.srcZ = 0;
    CUresult result = send_box(first, stream);
    return bounce_end(buffer, stream, result ? result : send_box(copy, stream));
}

static CUresult copy_2d(enum copy_kind kind, bool async, const CUDA_MEMCPY2D *box, CUstream stream)
{
    return box ? copy_box((struct box_copy){kind, async, {COPY_2D_FIELDS(box), .Depth = 1}}, stream)
               : CUDA_ERROR_INVALID_VALUE;
}

static CUresult copy_3d(bool async, const CUDA_MEMCPY3D *box, CUstream stream)
{
    return box ? copy_box((struct box_copy){COPY_3D, async, {COPY_3D_FIELDS(box)}}, stream)
               : CUDA_ERROR_INVALID_VALUE;
}

static CUresult copy_3d_peer(bool async, const CUDA_MEMCPY3D_PEER *box, CUstream stream)
{
    return box ? copy_box((struct box_copy){COPY_3D_PEER, async, *box}, stream)
               : CUDA_ERROR_INVALID_VALUE;
}

CUresult client_cuMemcpy2D_v2(const CUDA_MEMCPY2D *box)
{
    return copy_2d(COPY_2D, false, box, NULL);
}

CUresult client_cuMemcpy2DUnaligned_v2(const CUDA_MEMCPY2D *box)
{
    return copy_2d(COPY_2D_UNALIGNED, false, box, NULL);
}

CUresult client_cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *box, CUstream stream)
{
    return copy_2d(COPY_2D, true, box, stream);
}

CUresult client_cuMemcpy3D_v2(const CUDA_MEMCPY3D *box)
{
    return copy_3d(false, box, NULL);
}

CUresult client_cuMemcpy3DAsync_v2(const CUDA_MEMCPY3D *box, CUstream stream)
{
    return copy_3d(true, box, stream);
}

CUresult client_cuMemcpy3DPeer(const CUDA_MEMCPY3D_PEER *box)
{
    return note_peer_copy(copy_3d_peer(false, box, NULL));
}

CUresult client_cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER *box, CUstream stream)
{
    return copy_3d_peer(true, box, stream);
}
