// glibc's /etc/ld.so.cache. Editing it takes no ldconfig, which would have to run as the host's
// root among an image's files, and would drop the entries that the image's builder added by hand.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/numbers.h"

#define CACHE_BYTES_LIMIT (32 * MIB)
#define CACHE_ADDITION_LIMIT 8

struct cache_entry {
    const char *name;
    const char *path;
    int32_t kind;
    uint32_t kernel_version;
    uint64_t capabilities;
};

struct cache {
    struct cache_entry *entries; // in the order that the loader's search needs
    size_t count;
    const char **levels; // the folders under glibc-hwcaps, which entries refer to by index
    size_t level_count;
};

// The cache points into `bytes`, which a zero must follow. What the loader would ignore gives an
// empty cache. False only without memory.
bool cache_parse(const char *bytes, size_t size, struct cache *cache);
void cache_free(struct cache *cache);

// Whether the entry is for this name, and for x86-64.
bool cache_entry_is(const struct cache_entry *entry, const char *name);

// Makes `path` the only x86-64 library of this name.
void cache_set(struct cache *cache, const char *name, const char *path);

// A file that glibc 2.2 and later read, for the caller to free; NULL without memory.
char *cache_compose(const struct cache *cache, size_t *size);
