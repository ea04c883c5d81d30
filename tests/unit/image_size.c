#include "protocol/image_size.h"

#include <elf.h>

#include "unit.h"

struct cubin {
    Elf64_Ehdr header;
    Elf64_Shdr sections[2];
    char code[16];
};

static const struct cubin sound = {.header = {.e_ident = ELFMAG,
                                              .e_shoff = sizeof sound.header,
                                              .e_shentsize = sizeof *sound.sections},
                                   .sections = {{.sh_size = COUNT_OF(sound.sections)},
                                                {.sh_type = SHT_PROGBITS,
                                                 .sh_offset = offsetof(struct cubin, code),
                                                 .sh_size = sizeof sound.code}}};

TEST(an_image_that_is_cut_short_has_no_size)
{
    EXPECT(image_size(&sound, sizeof sound) == sizeof sound);
    for (size_t bound = 0; bound < sizeof sound; bound++)
        EXPECT(!image_size(&sound, bound));
    EXPECT(image_size("ptx", 4) == 4 && !image_size("ptx", 3));
}

TEST(damaged_headers_neither_wrap_around_nor_loop)
{
    struct cubin endless = sound, wrapping = sound;
    endless.header.e_shentsize = 0;
    endless.sections[0].sh_size = UINT64_MAX;
    wrapping.sections[1].sh_size = UINT64_MAX;
    const uint64_t fatbin[] = {16ULL << 48 | 0xba55ed50, UINT64_MAX};
    EXPECT(!image_size(&endless, IMAGE_SIZE_LIMIT));
    EXPECT(!image_size(&wrapping, IMAGE_SIZE_LIMIT));
    EXPECT(!image_size(fatbin, IMAGE_SIZE_LIMIT));
}

TEST(tile_ir_runs_past_its_zero_bytes_to_the_end_of_its_sections)
{
    uint8_t image[256] = "\x7fTileIR\0\x0d\x01\0\0" // the header
                         "\x02\x03\0\0\0"           // three bytes
                         "\x81\x82\x01\x08";        // 130 more, at a multiple of 8
    size_t size = 24 + 130 + 1;
    EXPECT(image_size(image, sizeof image) == size && image_size(image, size) == size);
    for (size_t bound = 0; bound < size; bound++)
        EXPECT(!image_size(image, bound));
    image[20] = 0;
    EXPECT(!image_size(image, sizeof image));
}
