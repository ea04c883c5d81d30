#include "net/link/transfers.h"

#include <stdlib.h>

struct transfer {
    char *bytes;
    size_t size;
    uint64_t first_piece;
    uint64_t holds; // incoming: pieces still to land; outgoing: pieces being read
};

static uint64_t count_pieces(size_t size)
{
    return size ? (size - 1) / PIECE_BYTES + 1 : 1;
}

static struct transfer *numbered(const struct transfers *transfers, uint64_t number)
{
    return &transfers->ring[number & (transfers->capacity - 1)];
}

void transfers_open(struct transfers *transfers, bool outgoing)
{
    *transfers = (struct transfers){.outgoing = outgoing, .confirmed = outgoing ? 0 : UINT64_MAX};
    pthread_mutex_init(&transfers->lock, NULL);
}

void transfers_close(struct transfers *transfers)
{
    pthread_mutex_destroy(&transfers->lock);
    free(transfers->ring);
}

static bool grow(struct transfers *transfers)
{
    size_t capacity = max_u64(64, 2 * transfers->capacity);
    struct transfer *ring = calloc(capacity, sizeof *ring);
    if (!ring)
        return false;
    for (uint64_t number = transfers->finished + 1; number <= transfers->added; number++)
        ring[number & (capacity - 1)] = *numbered(transfers, number);
    free(transfers->ring);
    transfers->ring = ring;
    transfers->capacity = capacity;
    return true;
}

bool transfers_add(struct transfers *transfers, void *bytes, size_t size)
{
    pthread_mutex_lock(&transfers->lock);
    bool fits = transfers->added - transfers->finished < transfers->capacity || grow(transfers);
    if (fits) {
        uint64_t pieces = count_pieces(size);
        *numbered(transfers, ++transfers->added) =
            (struct transfer){bytes, size, transfers->pieces, transfers->outgoing ? 0 : pieces};
        transfers->pieces += pieces;
    }
    pthread_mutex_unlock(&transfers->lock);
    return fits;
}

static uint64_t transfer_with(const struct transfers *transfers, uint64_t index)
{
    uint64_t low = transfers->finished + 1, high = transfers->added;
    while (low < high) {
        uint64_t middle = high - (high - low) / 2;
        if (numbered(transfers, middle)->first_piece <= index)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

bool transfers_find(struct transfers *transfers, uint64_t index, struct piece *piece)
{
    pthread_mutex_lock(&transfers->lock);
    bool found = index >= transfers->finished_pieces;
    if (found) {
        uint64_t number = transfer_with(transfers, index);
        struct transfer *transfer = numbered(transfers, number);
        size_t offset = (index - transfer->first_piece) * PIECE_BYTES;
        *piece = (struct piece){number, transfer->size,
                                offset ? transfer->bytes + offset : transfer->bytes,
                                min_u64(PIECE_BYTES, transfer->size - offset)};
        transfer->holds += transfers->outgoing;
    }
    pthread_mutex_unlock(&transfers->lock);
    return found;
}

static bool finish_some(struct transfers *transfers)
{
    uint64_t before = transfers->finished;
    while (transfers->finished < min_u64(transfers->added, transfers->confirmed)) {
        const struct transfer *oldest = numbered(transfers, transfers->finished + 1);
        if (oldest->holds)
            break;
        transfers->finished_pieces += count_pieces(oldest->size);
        transfers->finished++;
    }
    return transfers->finished != before;
}

bool transfers_release(struct transfers *transfers, const struct piece *piece)
{
    pthread_mutex_lock(&transfers->lock);
    numbered(transfers, piece->transfer)->holds--;
    bool grew = finish_some(transfers);
    pthread_mutex_unlock(&transfers->lock);
    return grew;
}

bool transfers_confirm(struct transfers *transfers, uint64_t number)
{
    pthread_mutex_lock(&transfers->lock);
    bool possible = number <= transfers->added;
    if (possible) {
        transfers->confirmed = max_u64(transfers->confirmed, number);
        finish_some(transfers);
    }
    pthread_mutex_unlock(&transfers->lock);
    return possible;
}
