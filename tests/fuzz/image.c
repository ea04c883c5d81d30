// The sizing of a module's image.
#include <elf.h>
#include <stdlib.h>

#include "fuzz.h"
#include "protocol/image_size.h"

void fuzz_prepare(void)
{
}

static void write_cubin(bool counts_in_first_section)
{
    struct cubin {
        Elf64_Ehdr header;
        Elf64_Shdr sections[2];
        Elf64_Phdr segment;
        char code[8];
    } cubin = {{.e_ident = ELFMAG,
                .e_phoff = offsetof(struct cubin, segment),
                .e_phentsize = sizeof cubin.segment,
                .e_phnum = 1,
                .e_shoff = offsetof(struct cubin, sections),
                .e_shentsize = sizeof *cubin.sections,
                .e_shnum = counts_in_first_section ? 0 : 2},
               .sections = {{.sh_size = 2},
                            {.sh_type = SHT_PROGBITS,
                             .sh_offset = offsetof(struct cubin, code),
                             .sh_size = sizeof cubin.code}}};
    REQUIRE(image_size(&cubin, IMAGE_SIZE_LIMIT) == sizeof cubin);
    seed_add(&cubin, sizeof cubin);
    seed_end();
}

void fuzz_write_seeds(void)
{
    static const uint32_t fatbin[] = {0xba55ed50, 16 << 16 | 1, 8, 0, 1, 2};
    static const char ptx[] = ".version 7.0\n";
    write_cubin(false);
    write_cubin(true);
    seed_add(fatbin, sizeof fatbin);
    seed_end();
    seed_add(ptx, sizeof ptx);
    seed_end();
}

void fuzz_try(struct input input)
{
    size_t size = image_size(input.bytes, input.size);
    REQUIRE(size <= input.size);
    if (!size)
        return;
    // What is sent is enough to find the same size again, with or without a bound; less is not.
    struct input sent = input_copy(&input, size);
    REQUIRE(image_size(sent.bytes, size) == size);
    REQUIRE(image_size(sent.bytes, IMAGE_SIZE_LIMIT) == size);
    REQUIRE(image_size(sent.bytes, size - 1) == 0);
    free((void *)sent.bytes);
}
