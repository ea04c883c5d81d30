#include "cli/cdi/loader_cache.h"

#include <ctype.h>
#include <stdlib.h>

#define MAGIC "glibc-ld.so.cache1.1"
#define LEGACY_MAGIC "ld.so-1.7.0" // before glibc 2.32, a table in this format came first
#define LEGACY_ENTRY_BYTES 12
#define LITTLE_ENDIAN_FLAG 2
#define X86_64_LIBRARY 0x0303
#define EXTENSION_MAGIC 0xeaa42174
#define LEVELS_TAG 1

struct legacy_header {
    char magic[sizeof LEGACY_MAGIC];
    uint32_t count;
};

// Strings are found by their distance from this header; the rest, from the file's start.
struct header {
    char magic[sizeof MAGIC - 1];
    uint32_t count;
    uint32_t string_bytes;
    uint32_t flags;
    uint32_t extension;
    uint32_t unused[3];
};

struct record {
    int32_t kind;
    uint32_t name;
    uint32_t path;
    uint32_t kernel_version;
    uint64_t capabilities;
};

struct extension {
    uint32_t magic;
    uint32_t count;
};

struct section {
    uint32_t tag;
    uint32_t flags;
    uint32_t start;
    uint32_t size;
};

struct source {
    const char *bytes;
    size_t size;
    size_t header;
    size_t string_bytes; // entries may share strings, and the copy must not grow without bound
};

static bool fetch(const struct source *source, uint64_t start, void *value, size_t size)
{
    if (start + size > source->size)
        return false;
    memcpy(value, source->bytes + start, size);
    return true;
}

static const char *string_at(struct source *source, uint32_t distance)
{
    if (source->header + distance >= source->size || source->string_bytes > CACHE_BYTES_LIMIT)
        return NULL;
    const char *string = source->bytes + source->header + distance;
    source->string_bytes += strlen(string) + 1;
    return string;
}

static bool find_header(struct source *source, struct header *header)
{
    struct legacy_header legacy;
    if (fetch(source, 0, &legacy, sizeof legacy) &&
        memcmp(legacy.magic, LEGACY_MAGIC, strlen(LEGACY_MAGIC)) == 0)
        source->header = round_up(sizeof legacy + mul_sat(legacy.count, LEGACY_ENTRY_BYTES),
                                  _Alignof(struct record));
    return fetch(source, source->header, header, sizeof *header) &&
           memcmp(header->magic, MAGIC, sizeof header->magic) == 0 &&
           mul_sat(header->count, sizeof(struct record)) <= source->size;
}

static struct section find_levels(const struct source *source, uint64_t at)
{
    struct extension extension;
    struct section section;
    if (!at || !fetch(source, at, &extension, sizeof extension) ||
        extension.magic != EXTENSION_MAGIC)
        return (struct section){0};
    for (at += sizeof extension; extension.count-- && fetch(source, at, &section, sizeof section);
         at += sizeof section)
        if (section.tag == LEVELS_TAG && section.size <= source->size)
            return section;
    return (struct section){0};
}

bool cache_parse(const char *bytes, size_t size, struct cache *cache)
{
    struct source source = {.bytes = bytes, .size = size};
    struct header header;
    if (!find_header(&source, &header))
        header = (struct header){0};
    struct section levels = find_levels(&source, header.extension);
    *cache = (struct cache){
        .entries = calloc(header.count + CACHE_ADDITION_LIMIT, sizeof *cache->entries),
        .levels = calloc(levels.size / sizeof(uint32_t) + 1, sizeof *cache->levels)};
    if (!cache->entries || !cache->levels)
        return false;

    struct record record;
    size_t first = source.header + sizeof header;
    for (size_t i = 0;
         i < header.count && fetch(&source, first + i * sizeof record, &record, sizeof record);
         i++) {
        struct cache_entry entry = {string_at(&source, record.name),
                                    string_at(&source, record.path), record.kind,
                                    record.kernel_version, record.capabilities};
        if (entry.name && entry.path)
            cache->entries[cache->count++] = entry;
    }
    uint32_t name;
    for (size_t at = 0; at + sizeof name <= levels.size; at += sizeof name) {
        if (!fetch(&source, levels.start + at, &name, sizeof name) ||
            !(cache->levels[cache->level_count] = string_at(&source, name)))
            break;
        cache->level_count++;
    }
    return true;
}

void cache_free(struct cache *cache)
{
    free(cache->entries);
    free(cache->levels);
}

bool cache_entry_is(const struct cache_entry *entry, const char *name)
{
    return entry->kind == X86_64_LIBRARY && strcmp(entry->name, name) == 0;
}

// To the loader, a run of digits is a number, and greater than any other character.
static bool is_greater(const char *a, const char *b)
{
    for (;;) {
        bool a_counts = isdigit((unsigned char)*a);
        bool b_counts = isdigit((unsigned char)*b);
        if (a_counts != b_counts)
            return a_counts;
        if (a_counts) {
            unsigned long a_number = strtoul(a, (char **)&a, 10);
            unsigned long b_number = strtoul(b, (char **)&b, 10);
            if (a_number != b_number)
                return a_number > b_number;
        } else if (*a != *b || !*a) {
            return *a > *b;
        } else {
            a++;
            b++;
        }
    }
}

void cache_set(struct cache *cache, const char *name, const char *path)
{
    struct cache_entry *entries = cache->entries;
    size_t kept = 0;
    for (size_t i = 0; i < cache->count; i++)
        if (!cache_entry_is(&entries[i], name))
            entries[kept++] = entries[i];
    size_t place = 0;
    while (place < kept && is_greater(entries[place].name, name))
        place++;
    memmove(&entries[place + 1], &entries[place], (kept - place) * sizeof *entries);
    entries[place] = (struct cache_entry){.name = name, .path = path, .kind = X86_64_LIBRARY};
    cache->count = kept + 1;
}

static uint32_t add_string(char *file, size_t *end, const char *string)
{
    size_t start = *end;
    *end = (size_t)(stpcpy(file + start, string) + 1 - file);
    return (uint32_t)start;
}

char *cache_compose(const struct cache *cache, size_t *size)
{
    size_t strings = sizeof(struct header) + cache->count * sizeof(struct record);
    size_t string_bytes = 0;
    for (size_t i = 0; i < cache->count; i++)
        string_bytes += strlen(cache->entries[i].name) + strlen(cache->entries[i].path) + 2;
    for (size_t i = 0; i < cache->level_count; i++)
        string_bytes += strlen(cache->levels[i]) + 1;
    size_t extension = round_up(strings + string_bytes, sizeof(uint32_t));
    struct section levels = {.tag = LEVELS_TAG,
                             .start = extension + sizeof(struct extension) + sizeof levels,
                             .size = cache->level_count * sizeof(uint32_t)};
    *size = levels.start + levels.size;
    char *file = calloc(1, *size);
    if (!file)
        return NULL;

    *(struct header *)file =
        (struct header){MAGIC, cache->count, string_bytes, LITTLE_ENDIAN_FLAG, extension, {0}};
    struct record *records = (struct record *)(file + sizeof(struct header));
    for (size_t i = 0; i < cache->count; i++) {
        const struct cache_entry *entry = &cache->entries[i];
        uint32_t name = add_string(file, &strings, entry->name);
        records[i] = (struct record){entry->kind, name, add_string(file, &strings, entry->path),
                                     entry->kernel_version, entry->capabilities};
    }
    *(struct extension *)(file + extension) = (struct extension){EXTENSION_MAGIC, 1};
    *(struct section *)(file + extension + sizeof(struct extension)) = levels;
    for (size_t i = 0; i < cache->level_count; i++)
        ((uint32_t *)(file + levels.start))[i] = add_string(file, &strings, cache->levels[i]);
    return file;
}
