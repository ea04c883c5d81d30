// Images of each format, JIT options and linking.
#include <elf.h>

#include "caller/cases.h"
#include "caller/makers.h"

#define FATBIN_MAGIC 0xba55ed50U
#define LARGE_IMAGE_BYTES (2 * MIB) // from here on, the worker maps the program's file
#define BODY_BYTES 512
#define FILE_FORMS 6

struct fatbin_header {
    uint32_t magic;
    uint16_t version;
    uint16_t header_size;
    uint64_t contents_size;
};

static const struct {
    struct fatbin_header header;
    char contents[LARGE_IMAGE_BYTES];
    char end[IMAGE_END_BYTES];
} large_fatbin = {
    {FATBIN_MAGIC, 1, sizeof(struct fatbin_header), LARGE_IMAGE_BYTES + IMAGE_END_BYTES},
    "large",
    IMAGE_END};

struct image {
    char *bytes;
    size_t size;
};

static struct image finish(void *bytes, size_t size)
{
    memcpy((char *)bytes + size - IMAGE_END_BYTES, IMAGE_END, IMAGE_END_BYTES);
    return (struct image){bytes, size};
}

static struct image make_ptx(void)
{
    size_t size = BODY_BYTES + seed_below(BODY_BYTES);
    char *text = new_buffer("ptx", size + 1);
    for (size_t i = 0; i < size; i++)
        text[i] = (char)(i ? 'a' + seed_below(26) : '/');
    text[size] = '\0';
    return finish(text, size);
}

static struct image make_fatbin(void)
{
    size_t size = BODY_BYTES + seed_below(BODY_BYTES);
    struct fatbin_header *header = new_buffer("fatbin", size);
    *header = (struct fatbin_header){FATBIN_MAGIC, 1, sizeof *header, size - sizeof *header};
    return finish(header, size);
}

enum elf_form {
    SECTION_TABLE_LAST,
    PROGRAM_TABLE_LAST,
    SECTION_LAST,
    COUNT_IN_FIRST_SECTION
};

// Its three parts each get a slot of one size, in the order that the form asks for.
static struct image make_elf(enum elf_form form)
{
    const size_t slot = 7 * sizeof(Elf64_Shdr);
    _Static_assert(7 * sizeof(Elf64_Shdr) == 8 * sizeof(Elf64_Phdr), "each table fills a slot");
    size_t at[3];
    for (size_t part = 0; part < COUNT_OF(at); part++)
        at[part] = sizeof(Elf64_Ehdr) + (part + 5 - form % 3) % 3 * slot;
    Elf64_Ehdr *header = new_buffer("elf", sizeof *header + 3 * slot);
    *header = (Elf64_Ehdr){.e_ident = ELFMAG,
                           .e_shoff = at[SECTION_TABLE_LAST],
                           .e_shentsize = sizeof(Elf64_Shdr),
                           .e_shnum = form == COUNT_IN_FIRST_SECTION ? 0 : 7,
                           .e_phoff = at[PROGRAM_TABLE_LAST],
                           .e_phentsize = sizeof(Elf64_Phdr),
                           .e_phnum = 8};
    Elf64_Shdr *sections = memset((char *)header + header->e_shoff, 0, slot);
    sections[0].sh_size = header->e_shnum ? 0 : 7;
    sections[1] =
        (Elf64_Shdr){.sh_type = SHT_PROGBITS, .sh_offset = at[SECTION_LAST], .sh_size = slot};
    sections[2] = (Elf64_Shdr){.sh_type = SHT_NOBITS, .sh_offset = slot, .sh_size = GIB};
    return finish(header, sizeof *header + 3 * slot);
}

static struct image make_bare_image(void)
{
    unsigned form = trial.round % FILE_FORMS;
    return form == 0 ? make_ptx() : form == 1 ? make_fatbin() : make_elf(form - 2);
}

const void *make_module_image(void)
{
    if (trial.round < 2 * FILE_FORMS)
        return make_bare_image().bytes;
    if (trial.round == 2 * FILE_FORMS)
        return &large_fatbin;
    struct fatbin_wrapper *wrapper = NEW(struct fatbin_wrapper);
    const void **linked = new_buffer("linked", 3 * sizeof *linked);
    linked[0] = make_fatbin().bytes;
    linked[1] = &large_fatbin;
    linked[2] = NULL;
    wrapper->magic = FATBIN_WRAPPER_MAGIC;
    wrapper->version = 1 + (int)trial.round % 2;
    wrapper->image = make_fatbin().bytes;
    if (wrapper->version == 2)
        wrapper->linked = linked;
    return wrapper;
}

const char *make_image_path(void)
{
    struct image image = make_bare_image();
    return make_file(image.bytes, image.size);
}

static const CUjit_option jit_options[] = {
    CU_JIT_INFO_LOG_BUFFER,   CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES,
    CU_JIT_WALL_TIME,         CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
    CU_JIT_ERROR_LOG_BUFFER,  CU_JIT_MAX_REGISTERS,
    CU_JIT_THREADS_PER_BLOCK,
};

unsigned seed_jit_count(void)
{
    return trial.round % (COUNT_OF(jit_options) + 1);
}

CUjit_option *make_jit_options(unsigned count)
{
    return count
               ? memcpy(new_buffer("options", sizeof jit_options), jit_options, sizeof jit_options)
               : NULL;
}

// Some logs are too short for what the driver has to say.
void **make_jit_values(unsigned count, const CUjit_option *options)
{
    void **values = count ? new_buffer("values", count * sizeof *values) : NULL;
    size_t capacity = trial.round < COUNT_OF(jit_options) ? 200 : 10;
    for (unsigned i = 0; i < count; i++) {
        bool is_info = options[i] <= CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES;
        if (options[i] == CU_JIT_INFO_LOG_BUFFER || options[i] == CU_JIT_ERROR_LOG_BUFFER)
            values[i] = new_buffer("log", capacity + is_info);
        else if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
                 options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = (void *)(capacity + is_info);
    }
    return values;
}

CUlibraryOption *make_library_options(void)
{
    static CUlibraryOption options[] = {CU_LIBRARY_BINARY_IS_PRESERVED,
                                        CU_LIBRARY_HOST_UNIVERSAL_FUNCTION_AND_DATA_TABLE};
    return options;
}

// The runtime passes each of these: no array, a null table, and an empty one.
void **make_library_values(void)
{
    static CUlibraryHostUniversalFunctionAndDataTable empty;
    static void *values[][2] = {{NULL, NULL}, {(void *)1, &empty}};
    return trial.round / 3 % 3 == 2 ? NULL : values[trial.round / 3 % 3];
}

static void watch(const char *name, CUresult result)
{
    snprintf(trial.script.watched, sizeof trial.script.watched, "%s", name);
    trial.script.result = result;
}

CASE(later_calls_write_the_logs_that_a_link_was_created_with)
{
    unsigned count = COUNT_OF(jit_options);
    CUjit_option *options = make_jit_options(count);
    CUlinkState *state = NEW(CUlinkState);
    void **values = make_jit_values(count, options);
    struct image ptx = make_ptx();
    watch("cuLinkCreate_v2", CUDA_SUCCESS);
    TRY(cuLinkCreate_v2, count, options, values, state);
    watch("cuLinkAddData_v2", CUDA_ERROR_INVALID_PTX);
    TRY(cuLinkAddData_v2, *state, CU_JIT_INPUT_PTX, ptx.bytes, ptx.size, "short", 0, NULL, NULL);
    watch("cuLinkAddData_v2", CUDA_SUCCESS);
    TRY(cuLinkAddData_v2, *state, CU_JIT_INPUT_PTX, ptx.bytes, ptx.size + 1, NULL, 0, NULL, NULL);
    TRY(cuLinkAddFile_v2, *state, CU_JIT_INPUT_PTX, make_file(ptx.bytes, ptx.size), 0, NULL, NULL);
    watch("cuLinkComplete", CUDA_ERROR_NO_BINARY_FOR_GPU);
    TRY(cuLinkComplete, *state, &(void *){0}, &(size_t){0});
    watch("cuLinkDestroy", CUDA_SUCCESS);
    TRY(cuLinkDestroy, *state);
}

CLIENT_CASE(missing_files_and_lists_of_symbols_are_refused)
{
    const char *missing = "/proc/self/missing";
    CUmodule module;
    CUlibrary library;
    EXPECT(CUDA_ERROR_FILE_NOT_FOUND, cuModuleLoad, &module, missing);
    EXPECT(CUDA_ERROR_FILE_NOT_FOUND, cuLibraryLoadFromFile, &library, missing, NULL, NULL, 0, NULL,
           NULL, 0);
    EXPECT(CUDA_ERROR_FILE_NOT_FOUND, cuLinkAddFile_v2, NULL, CU_JIT_INPUT_PTX, missing, 0, NULL,
           NULL);
    EXPECT(CUDA_ERROR_NOT_SUPPORTED, cuModuleLoadDataEx, &module, make_ptx().bytes, 1,
           &(CUjit_option){CU_JIT_GLOBAL_SYMBOL_NAMES}, &(void *){&missing});
}
