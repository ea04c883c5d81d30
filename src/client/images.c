#include "client/images.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/maps.h"
#include "client/connection.h"
#include "client/distant.h"
#include "wire/shared_file.h"

// Below this, copying is quicker than finding the file that the image lies in.
#define SHARE_BY_FILE_BYTES (2 * MIB)
#define FATBIN_MAGIC 0xba55ed50U

struct fatbin_header {
    uint32_t magic;
    uint16_t version;
    uint16_t header_size;
    uint64_t contents_size;
};

static size_t elf_size(const char *image)
{
    Elf64_Ehdr header;
    memcpy(&header, image, sizeof header);
    size_t size = larger(header.e_shoff + (size_t)header.e_shnum * header.e_shentsize,
                         header.e_phoff + (size_t)header.e_phnum * header.e_phentsize);
    size_t section_count = header.e_shnum;
    for (size_t i = 0; header.e_shoff && i < larger(section_count, 1); i++) {
        Elf64_Shdr section;
        memcpy(&section, image + header.e_shoff + i * header.e_shentsize, sizeof section);
        if (!section_count) // too many for the header, so the first section has the count
            section_count = section.sh_size;
        else if (section.sh_type > SHT_NULL && section.sh_type < SHT_NOBITS)
            size = larger(size, section.sh_offset + section.sh_size);
    }
    return larger(size, larger(header.e_shoff + section_count * header.e_shentsize, sizeof header));
}

static bool starts_with(const void *image, uint32_t magic)
{
    return strncmp(image, (const char *)&magic, sizeof magic) == 0;
}

static size_t image_size(const char *image)
{
    if (strncmp(image, ELFMAG, SELFMAG) == 0)
        return elf_size(image);
    if (!starts_with(image, FATBIN_MAGIC))
        return strlen(image) + 1;
    struct fatbin_header header;
    memcpy(&header, image, sizeof header);
    return header.header_size + header.contents_size;
}

struct search {
    struct span wanted;
    int file;
    uint64_t offset;
};

static bool open_if_inside(const struct mapping *mapping, void *argument)
{
    struct search *search = argument;
    if (mapping->end <= search->wanted.start)
        return true;
    if (mapping->start <= search->wanted.start && !mapping->writable &&
        search->wanted.size <= mapping->end - search->wanted.start) {
        search->file = mapping_open(mapping, O_RDONLY);
        search->offset = mapping->offset + (search->wanted.start - mapping->start);
    }
    return false;
}

static int copy_to_file(const char *bytes, size_t size)
{
    int file = shared_file_create("culvert-image", size);
    while (file >= 0 && size) {
        ssize_t written = write(file, bytes, size);
        if (written < 0 && errno != EINTR) {
            close(file);
            return -1;
        }
        bytes += written > 0 ? written : 0;
        size -= written > 0 ? (size_t)written : 0;
    }
    return file;
}

// A large image usually lies in a library on disk, which the worker can map without any copy.
static CUresult send_part(const void *bytes, size_t size, struct sent_image *sent)
{
    if (!bytes || sent->facts.part_count == IMAGE_PART_LIMIT)
        return CUDA_ERROR_INVALID_IMAGE;
    struct search search = {{(uintptr_t)bytes, size}, -1, 0};
    if (size >= SHARE_BY_FILE_BYTES)
        maps_walk(open_if_inside, &search);
    if (search.file < 0) {
        search.file = copy_to_file(bytes, size);
        search.offset = 0;
    }
    if (search.file < 0) {
        log_error("cannot share a module of %zu bytes: %m; check `ulimit -n` and -f", size);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    file_token token = connection_send_file(search.file);
    if (token)
        distant_tell((struct note){NOTE_IMAGE, 0, token, {search.offset, size}});
    sent->parts[sent->facts.part_count++] =
        (struct image_part){token, connection.distant ? 0 : search.offset, size};
    close(search.file);
    return CUDA_SUCCESS;
}

CUresult image_send(const void *image, struct sent_image *sent)
{
    sent->facts = (struct image_facts){0};
    CUresult result = connection_check();
    if (result || !image)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    if (!starts_with(image, FATBIN_WRAPPER_MAGIC))
        return send_part(image, image_size(image), sent);
    const struct fatbin_wrapper *wrapper = image;
    sent->facts.wrapper_version = (uint32_t)wrapper->version;
    result = send_part(wrapper->image, wrapper->image ? image_size(wrapper->image) : 0, sent);
    for (const void **linked = wrapper->version == 2 ? wrapper->linked : NULL;
         !result && linked && *linked; linked++)
        result = send_part(*linked, image_size(*linked), sent);
    return result;
}

char *read_whole_file(const char *path, size_t *size)
{
    FILE *file = fopen(path, "re");
    struct stat facts;
    char *bytes = NULL;
    if (file && fstat(fileno(file), &facts) == 0 && S_ISREG(facts.st_mode))
        bytes = malloc((size_t)facts.st_size + 1);
    if (bytes) {
        *size = fread(bytes, 1, (size_t)facts.st_size, file);
        bytes[*size] = '\0';
    }
    if (file)
        fclose(file);
    return bytes;
}

// Its length is known, so a damaged file is left for the driver to judge.
CUresult image_send_file(const char *path, struct sent_image *sent)
{
    sent->facts = (struct image_facts){0};
    CUresult result = connection_check();
    if (result || !path)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    size_t size;
    char *bytes = read_whole_file(path, &size);
    result = bytes ? send_part(bytes, size + 1, sent) : CUDA_ERROR_FILE_NOT_FOUND;
    free(bytes);
    return result;
}
