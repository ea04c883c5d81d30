// The unfinished bulk transfers of one direction. The owner adds them, and subflows work on pieces.
#pragma once
#include <pthread.h>
#include <stdatomic.h>

#include "net/link/format.h"

struct transfer;

struct transfers {
    bool outgoing;
    pthread_mutex_t lock;  // guards every change; the atomics may be read without it
    struct transfer *ring; // indexed by number
    size_t capacity;
    uint64_t added;
    uint64_t confirmed; // by the peer, if outgoing
    _Atomic uint64_t finished;
    _Atomic uint64_t pieces;          // of all that were added
    _Atomic uint64_t finished_pieces; // of those up to `finished`
};

struct piece {
    uint64_t transfer;
    uint64_t transfer_size;
    char *bytes;
    size_t size;
};

void transfers_open(struct transfers *transfers, bool outgoing);
void transfers_close(struct transfers *transfers);

// False if memory ran out.
bool transfers_add(struct transfers *transfers, void *bytes, size_t size);

// Finds a piece below `pieces`; false if its transfer has finished. Whatever the peer claims, the
// transfer then stays unfinished until transfers_release().
bool transfers_find(struct transfers *transfers, uint64_t index, struct piece *piece);

// Call it when an incoming piece has landed, or an outgoing one is no longer being read. True if
// `finished` grew.
bool transfers_release(struct transfers *transfers, const struct piece *piece);

// The peer has all up to `number`. False if there are not that many.
bool transfers_confirm(struct transfers *transfers, uint64_t number);
