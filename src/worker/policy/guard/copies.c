// The driver takes any address that it does not know for pageable memory, and uses it as given.
#include <pthread.h>

#include "protocol/layout.h"
#include "protocol/shapes.h"
#include "worker/core/address_space.h"
#include "worker/core/span_set.h"
#include "worker/policy/guard/hooks.h"

#define LARGEST_ELEMENT_BYTES 16 // of an array

// A graph's allocations have addresses before they have memory.
static pthread_mutex_t graph_memory_lock = PTHREAD_MUTEX_INITIALIZER;
static struct range_index graph_memory;

void note_graph_memory(struct span memory)
{
    pthread_mutex_lock(&graph_memory_lock);
    spans_add(&graph_memory, memory);
    pthread_mutex_unlock(&graph_memory_lock);
}

void note_stream_allocation(CUresult result, const CUdeviceptr *address, size_t size,
                            CUstream stream)
{
    if (!result && stream_is_capturing(stream))
        note_graph_memory((struct span){*address, size});
}

static bool is_graph_memory(struct span bytes)
{
    pthread_mutex_lock(&graph_memory_lock);
    bool covered = spans_cover(&graph_memory, bytes);
    pthread_mutex_unlock(&graph_memory_lock);
    return covered;
}

struct pointer_facts {
    unsigned type; // zero if the driver does not know it
    unsigned managed;
    struct span range;
};

static struct pointer_facts facts_of(uint64_t address)
{
    struct pointer_facts facts = {0};
    CUpointer_attribute asked[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void *answers[] = {&facts.type, &facts.managed, &facts.range.start, &facts.range.size};
    native_driver->cuPointerGetAttributes(COUNT_OF(asked), asked, answers, address);
    return facts;
}

// A copy may run over several mappings of virtual memory. The CPU can use none of those, and the
// driver checks what lies between the ends. It can use managed memory.
static bool is_device_memory(struct span bytes)
{
    struct pointer_facts first = facts_of(bytes.start);
    if (first.managed && first.range.size)
        return span_covers(first.range, bytes);
    if (!first.managed && first.type != CU_MEMORYTYPE_DEVICE)
        return false;
    return span_covers(first.range, bytes) || facts_of(span_end(bytes) - 1).type == first.type;
}

CUresult admit_address(uint64_t address, uint64_t size)
{
    struct span bytes = {address, size};
    if (!size)
        return CUDA_SUCCESS;
    bool allowed = address < USER_ADDRESS_LIMIT && size <= USER_ADDRESS_LIMIT &&
                   (object_at(bytes).value || address_space_is_clients(bytes) ||
                    is_device_memory(bytes) || is_graph_memory(bytes));
    return allowed ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult admit_addresses(const CUdeviceptr *addresses, const size_t *sizes, size_t count)
{
    CUresult result = sizes ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; !result && i < count; i++)
        result = admit_address(addresses[i], sizes[i]);
    return result;
}

static uint64_t plus(uint64_t a, uint64_t b)
{
    return a + b < a ? UINT64_MAX : a + b;
}

// Memory that is laid out in rows and slices.
struct grid {
    uint64_t base;
    uint64_t pitch;
    uint64_t height;
};

static uint64_t address_in(struct grid grid, uint64_t x, uint64_t y, uint64_t z)
{
    return plus(plus(grid.base, x), mul_sat(plus(mul_sat(z, grid.height), y), grid.pitch));
}

// A pitch or a height of zero may stand for the box's own.
static CUresult admit_rows(struct grid grid, CUoffset3D corner, CUextent3D extent)
{
    if (!extent.width || !extent.height || !extent.depth)
        return CUDA_SUCCESS;
    uint64_t start = address_in(grid, corner.x, corner.y, corner.z);
    grid.pitch = grid.pitch ? grid.pitch : extent.width;
    grid.height = grid.height ? grid.height : extent.height;
    uint64_t end = address_in(grid, plus(corner.x, extent.width), plus(corner.y, extent.height - 1),
                              plus(corner.z, extent.depth - 1));
    return end < UINT64_MAX ? admit_address(start, end - start) : CUDA_ERROR_INVALID_VALUE;
}

static CUresult admit_side(const CUDA_MEMCPY3D_PEER *box, bool source)
{
    CUmemorytype type = source ? box->srcMemoryType : box->dstMemoryType;
    if (type == CU_MEMORYTYPE_ARRAY)
        return handle_admit(HANDLE(HANDLE_CUarray, source ? box->srcArray : box->dstArray));
    if (type != CU_MEMORYTYPE_HOST && type != CU_MEMORYTYPE_UNIFIED)
        return CUDA_SUCCESS;
    struct grid grid = source ? (struct grid){box->srcDevice, box->srcPitch, box->srcHeight}
                              : (struct grid){box->dstDevice, box->dstPitch, box->dstHeight};
    if (type == CU_MEMORYTYPE_HOST)
        grid.base = (uint64_t)(source ? box->srcHost : box->dstHost);
    CUoffset3D corner = source ? (CUoffset3D){box->srcXInBytes, box->srcY, box->srcZ}
                               : (CUoffset3D){box->dstXInBytes, box->dstY, box->dstZ};
    return admit_rows(grid, corner, (CUextent3D){box->WidthInBytes, box->Height, box->Depth});
}

CUresult admit_peer_box(const CUDA_MEMCPY3D_PEER *box)
{
    const CUcontext contexts[] = {box->srcContext, box->dstContext};
    CUresult result = handles_admit(HANDLE_CUcontext, contexts, COUNT_OF(contexts));
    if (!result)
        result = admit_side(box, true);
    return result ? result : admit_side(box, false);
}

CUresult admit_box(const CUDA_MEMCPY3D *box)
{
    return admit_peer_box(&(CUDA_MEMCPY3D_PEER){COPY_3D_FIELDS(box), .srcContext = box->reserved0,
                                                .dstContext = box->reserved1});
}

CUresult admit_flat_box(const CUDA_MEMCPY2D *box)
{
    return admit_peer_box(&(CUDA_MEMCPY3D_PEER){COPY_2D_FIELDS(box), .Depth = 1});
}

// Beside an array, lengths count its elements. The driver bounds a copy by memory that it knows.
static CUresult admit_operand(const CUmemcpy3DOperand *operand, const CUmemcpy3DOperand *other,
                              CUextent3D extent)
{
    if (operand->type == CU_MEMCPY_OPERAND_TYPE_ARRAY)
        return handle_admit(HANDLE(HANDLE_CUarray, operand->op.array.array));
    uint64_t base = operand->op.ptr.ptr;
    if (other->type == CU_MEMCPY_OPERAND_TYPE_ARRAY && facts_of(base).type)
        return admit_address(base, 1);
    size_t element = other->type == CU_MEMCPY_OPERAND_TYPE_ARRAY ? LARGEST_ELEMENT_BYTES : 1;
    extent.width = mul_sat(extent.width, element);
    struct grid grid = {base, mul_sat(operand->op.ptr.rowLength, element),
                        operand->op.ptr.layerHeight};
    return admit_rows(grid, (CUoffset3D){0}, extent);
}

CUresult admit_box_batch(const CUDA_MEMCPY3D_BATCH_OP *copies, size_t count)
{
    CUresult result = CUDA_SUCCESS;
    for (const CUDA_MEMCPY3D_BATCH_OP *at = copies; !result && at < copies + count; at++) {
        result = admit_operand(&at->src, &at->dst, at->extent);
        if (!result)
            result = admit_operand(&at->dst, &at->src, at->extent);
    }
    return result;
}
