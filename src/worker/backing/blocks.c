#include "worker/backing/blocks.h"

#include <pthread.h>
#include <stdlib.h>

struct block *blocks;
struct range_index views;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void blocks_lock(void)
{
    pthread_mutex_lock(&lock);
}

void blocks_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

static struct swap_gpu *figures_of(const struct block *block)
{
    return &own_account->swap.gpus[block_device(block)];
}

struct block *block_new(const CUmemAllocationProp *properties, uint64_t size, uint64_t piece_bytes,
                        enum block_sharing sharing)
{
    static uint64_t serial;
    size_t count = (size + piece_bytes - 1) / piece_bytes;
    struct block *block = calloc(1, sizeof *block + count * sizeof *block->pieces);
    if (!block)
        return NULL;
    *block = (struct block){blocks, &blocks, *properties, size, ++serial, sharing, 1, NULL, count};
    if (blocks)
        blocks->link = &block->next;
    blocks = block;
    for (size_t i = 0; i < count; i++)
        block->pieces[i].span =
            (struct span){i * piece_bytes, min_u64(piece_bytes, size - i * piece_bytes)};
    return block;
}

// To find out piece by piece would leave the neighbours no memory for a moment.
static bool is_beyond_reach(CUdevice device, uint64_t size)
{
    uint64_t available;
    return read_free(device, &available) && size > available;
}

CUresult block_create(struct block **made, const CUmemAllocationProp *properties, uint64_t size,
                      uint64_t piece_bytes)
{
    CUdevice device = properties->location.id;
    bool is_hopeless = size > own_account->swap.gpus[device].size ||
                       (size > piece_bytes && is_beyond_reach(device, size));
    struct block *block =
        is_hopeless ? NULL : block_new(properties, size, piece_bytes, BLOCK_PRIVATE);
    if (!block)
        return CUDA_ERROR_OUT_OF_MEMORY;
    for (struct piece *piece = block->pieces; piece < block->pieces + block->piece_count; piece++) {
        CUresult result = piece_attach(block, piece);
        if (result) {
            block_release(block);
            return result;
        }
        figures_of(block)->movable += piece->span.size;
    }
    *made = block;
    return CUDA_SUCCESS;
}

void piece_drop_copy(struct piece *piece)
{
    if (piece->copy)
        store_give(piece->copy, piece_frames(piece));
    piece->copy = NULL;
}

static void end_if_unused(struct block *block)
{
    if (block->references || block->views)
        return;
    struct swap_gpu *figures = figures_of(block);
    for (struct piece *piece = block->pieces; piece < block->pieces + block->piece_count; piece++) {
        if (piece->memory)
            native_driver->cuMemRelease(piece->memory);
        if (piece->memory && block->sharing != BLOCK_IMPORTED) {
            *(block->sharing ? &figures->shared : &figures->movable) -= piece->span.size;
        } else if (piece->copy) {
            figures->swapped -= piece->span.size;
            store_need(piece->copy, piece_frames(piece), -1);
        }
        piece_drop_copy(piece);
    }
    if ((*block->link = block->next))
        block->next->link = block->link;
    free(block);
}

void block_release(struct block *block)
{
    block->references--;
    end_if_unused(block);
}

void block_export(struct block *block)
{
    if (block->sharing != BLOCK_PRIVATE)
        return;
    block->sharing = BLOCK_EXPORTED;
    figures_of(block)->movable -= block->size;
    figures_of(block)->shared += block->size;
}

// The addresses at which the view shows any of the piece.
static struct span place_of(const struct view *view, const struct piece *piece)
{
    struct span part = span_intersection(piece->span, (struct span){view->offset, view->span.size});
    return (struct span){view->span.start + part.start - view->offset, part.size};
}

static CUresult map_piece(const struct view *view, const struct piece *piece)
{
    struct span place = place_of(view, piece);
    uint64_t offset = sub_sat(view->offset, piece->span.start);
    return place.size ? native_driver->cuMemMap(place.start, place.size, offset, piece->memory, 0)
                      : CUDA_SUCCESS;
}

static void unmap_piece(const struct view *view, const struct piece *piece)
{
    struct span place = place_of(view, piece);
    if (place.size && piece->memory)
        native_driver->cuMemUnmap(place.start, place.size);
}

static CUresult grant(const struct view *view, struct span place)
{
    CUmemAccessDesc grants[SWAP_GPU_LIMIT];
    size_t count = 0;
    for (CUdevice device = 0; device < SWAP_GPU_LIMIT; device++)
        if (view->readers >> device & 1)
            grants[count++] =
                (CUmemAccessDesc){{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
                                  view->writers >> device & 1 ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                              : CU_MEM_ACCESS_FLAGS_PROT_READ};
    return count && place.size
               ? native_driver->cuMemSetAccess(place.start, place.size, grants, count)
               : CUDA_SUCCESS;
}

CUresult view_grant(const struct view *view)
{
    return grant(view, view->span);
}

CUresult view_map(struct view *view, struct block *block)
{
    CUresult result = CUDA_SUCCESS;
    size_t mapped = 0;
    while (mapped < block->piece_count && !(result = map_piece(view, &block->pieces[mapped])))
        mapped++;
    if (!result)
        result = view_grant(view);
    if (!result && !range_index_add(&views, &view->span))
        result = CUDA_ERROR_OUT_OF_MEMORY;
    if (result) {
        while (mapped)
            unmap_piece(view, &block->pieces[--mapped]);
        return result;
    }
    view->block = block;
    view->next = block->views;
    block->views = view;
    return CUDA_SUCCESS;
}

void view_unmap(struct view *view)
{
    struct block *block = view->block;
    for (size_t i = 0; i < block->piece_count; i++)
        unmap_piece(view, &block->pieces[i]);
    range_index_remove(&views, &view->span);
    struct view **link = &block->views;
    while (*link != view)
        link = &(*link)->next;
    *link = view->next;
    end_if_unused(block);
}

static void detach(struct block *block, struct piece *piece, const struct view *end)
{
    for (const struct view *view = block->views; view != end; view = view->next)
        unmap_piece(view, piece);
    native_driver->cuMemRelease(piece->memory);
    piece->memory = 0;
}

CUresult piece_attach(struct block *block, struct piece *piece)
{
    CUmemGenericAllocationHandle memory;
    CUresult result = native_driver->cuMemCreate(&memory, piece->span.size, &block->properties, 0);
    if (result)
        return result;
    piece->memory = memory;
    for (const struct view *view = block->views; view && !result; view = view->next) {
        if ((result = map_piece(view, piece)))
            detach(block, piece, view);
        else if ((result = grant(view, place_of(view, piece))))
            detach(block, piece, view->next);
    }
    return result;
}

void piece_note_arrival(struct block *block, struct piece *piece)
{
    figures_of(block)->movable += piece->span.size;
    figures_of(block)->swapped -= piece->span.size;
    store_need(piece->copy, piece_frames(piece), -1);
}

void piece_evict(struct block *block, struct piece *piece)
{
    detach(block, piece, NULL);
    store_need(piece->copy, piece_frames(piece), 1);
    figures_of(block)->swapped += piece->span.size;
    figures_of(block)->movable -= piece->span.size;
}
