#include "protocol/image_size.h"

#include <elf.h>
#include <stdbool.h>

#define FATBIN_MAGIC "\x50\xed\x55\xba"
#define TILE_IR_MAGIC "\x7fTileIR"
#define TILE_IR_HEADER_BYTES 12 // the magic, a zero and the version
#define TILE_IR_ALIGNED 0x80
#define SECTION_LIMIT (1 << 24)
#define DAMAGED UINT64_MAX // beyond any bound

struct fatbin_header {
    uint32_t magic;
    uint16_t version;
    uint16_t header_size;
    uint64_t contents_size;
};

static uint64_t end_of(uint64_t offset, uint64_t size)
{
    return size > DAMAGED - offset ? DAMAGED : offset + size;
}

static Elf64_Shdr section_at(const char *image, const Elf64_Ehdr *header, uint64_t index)
{
    Elf64_Shdr section;
    memcpy(&section, image + header->e_shoff + index * header->e_shentsize, sizeof section);
    return section;
}

// Of the table of sections, and of their contents.
static uint64_t sections_end(const char *image, const Elf64_Ehdr *header, size_t bound)
{
    if (header->e_shentsize < sizeof(Elf64_Shdr) ||
        end_of(header->e_shoff, header->e_shentsize) > bound)
        return DAMAGED;
    // When they are too many for the header, the first section has the count.
    uint64_t count = header->e_shnum ? header->e_shnum : section_at(image, header, 0).sh_size;
    if (count > SECTION_LIMIT)
        return DAMAGED;
    uint64_t end = header->e_shoff + max_u64(count, 1) * header->e_shentsize;
    for (uint64_t i = 0; i < count && end <= bound; i++) {
        Elf64_Shdr section = section_at(image, header, i);
        if (section.sh_type > SHT_NULL && section.sh_type < SHT_NOBITS)
            end = max_u64(end, end_of(section.sh_offset, section.sh_size));
    }
    return end;
}

static uint64_t elf_size(const char *image, size_t bound)
{
    Elf64_Ehdr header;
    if (bound < sizeof header)
        return DAMAGED;
    memcpy(&header, image, sizeof header);
    uint64_t segments_end = end_of(header.e_phoff, mul_sat(header.e_phnum, header.e_phentsize));
    return max_u64(max_u64(sizeof header, segments_end),
                   header.e_shoff ? sections_end(image, &header, bound) : 0);
}

static uint64_t fatbin_size(const char *image, size_t bound)
{
    struct fatbin_header header;
    if (bound < sizeof header)
        return DAMAGED;
    memcpy(&header, image, sizeof header);
    return max_u64(sizeof header, end_of(header.header_size, header.contents_size));
}

// Seven bits in each byte, the lowest first.
static uint64_t take_varint(const uint8_t *image, uint64_t *at, size_t bound)
{
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && *at < bound; shift += 7) {
        value |= (uint64_t)(image[*at] & 0x7f) << shift;
        if (!(image[(*at)++] & 0x80))
            return value;
    }
    return DAMAGED;
}

// Sections follow the header until a zero byte. Each has a kind, a length and maybe an alignment.
static uint64_t tile_ir_size(const uint8_t *image, size_t bound)
{
    for (uint64_t at = TILE_IR_HEADER_BYTES; at < bound;) {
        uint8_t kind = image[at++];
        if (!kind)
            return at;
        uint64_t length = take_varint(image, &at, bound);
        uint64_t alignment = kind & TILE_IR_ALIGNED ? take_varint(image, &at, bound) : 1;
        if (!alignment || alignment > UINT32_MAX)
            return DAMAGED;
        at = end_of(end_of(at, (alignment - at % alignment) % alignment), length);
    }
    return DAMAGED;
}

// It stops at a zero byte, after which short PTX has no more.
static bool starts_with(const char *image, size_t bound, const char *magic)
{
    return bound >= strlen(magic) && strncmp(image, magic, strlen(magic)) == 0;
}

size_t image_size(const void *image, size_t bound)
{
    uint64_t size = starts_with(image, bound, ELFMAG)          ? elf_size(image, bound)
                    : starts_with(image, bound, FATBIN_MAGIC)  ? fatbin_size(image, bound)
                    : starts_with(image, bound, TILE_IR_MAGIC) ? tile_ir_size(image, bound)
                                                               : strnlen(image, bound) + 1;
    return size <= bound ? size : 0;
}
