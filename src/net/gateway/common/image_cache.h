// One tenant's module images and parts of weights, in a folder that several gateways share. Each is
// a file that holds just those bytes, named HASH.v1 for a module and HASH.w1 for weights. Each kind
// has its own limit, and those used longest ago are removed first.
#pragma once
#include <stdbool.h>

#include "net/gateway/common/packet.h"

struct image_hash {
    uint8_t bytes[IMAGE_HASH_BYTES];
};

struct image_hash image_hash_of(const uint8_t *image, size_t size);

// Until this is called, nothing is kept or found. It keeps the pointer. The tenant's ledger has the
// limit, and the size so far.
void image_cache_open(const char *folder);

// Returns a file to read, whose bytes have been checked against the hash; or -1.
int image_cache_find(enum image_kind kind, const struct image_hash *hash, size_t size);

bool image_cache_keeps(enum image_kind kind);
void image_cache_empty(enum image_kind kind);
void image_cache_add(enum image_kind kind, const struct image_hash *hash, const uint8_t *image,
                     size_t size);
