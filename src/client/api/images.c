#include "client/api/images.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "client/hostmem/remote.h"
#include "client/rpc/connection.h"
#include "os/maps.h"
#include "os/shared_file.h"
#include "protocol/image_size.h"

// Below this, copying is quicker than finding the file that the image lies in.
#define SHARE_BY_FILE_BYTES (2 * MIB)

static bool starts_with(const void *image, uint32_t magic)
{
    return strncmp(image, (const char *)&magic, sizeof magic) == 0;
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
    if (!size || sent->facts.part_count == IMAGE_PART_LIMIT)
        return CUDA_ERROR_INVALID_IMAGE;
    if (size > (connection.remote ? REMOTE_IMAGE_SIZE_LIMIT : IMAGE_SIZE_LIMIT)) {
        log_error("refused a module of %zu MiB: one may have %zu GiB, or %zu GiB over a network; "
                  "split it, or build it for fewer GPUs",
                  size / MIB, IMAGE_SIZE_LIMIT / GIB, REMOTE_IMAGE_SIZE_LIMIT / GIB);
        return CUDA_ERROR_INVALID_IMAGE;
    }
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
    file_id id = connection_send_file(search.file);
    if (id)
        remote_tell((struct memory_command){COMMAND_IMAGE, 0, id, {search.offset, size}});
    sent->parts[sent->facts.part_count++] =
        (struct image_part){id, connection.remote ? 0 : search.offset, size};
    close(search.file);
    return CUDA_SUCCESS;
}

static CUresult send_unbounded(const void *image, struct sent_image *sent)
{
    return send_part(image, image ? image_size(image, TIB) : 0, sent);
}

CUresult image_send(const void *image, struct sent_image *sent)
{
    sent->facts = (struct image_facts){0};
    CUresult result = connection_check();
    if (result || !image)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    if (!starts_with(image, FATBIN_WRAPPER_MAGIC))
        return send_unbounded(image, sent);
    const struct fatbin_wrapper *wrapper = image;
    sent->facts.wrapper_version = (uint32_t)wrapper->version;
    result = send_unbounded(wrapper->image, sent);
    for (const void **linked = wrapper->version == 2 ? wrapper->linked : NULL;
         !result && linked && *linked; linked++)
        result = send_unbounded(*linked, sent);
    return result;
}

bool image_is_small_cubin(const void *image, const struct sent_image *sent)
{
    return strncmp(image, ELFMAG, SELFMAG) == 0 && sent->parts[0].size <= SMALL_IMAGE_BYTES;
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

// The driver gets no length, so it would read past the end of a file that was cut short.
CUresult image_send_file(const char *path, struct sent_image *sent)
{
    sent->facts = (struct image_facts){0};
    CUresult result = connection_check();
    if (result || !path)
        return result ? result : CUDA_ERROR_INVALID_VALUE;
    size_t size;
    char *bytes = read_whole_file(path, &size);
    if (!bytes)
        return CUDA_ERROR_FILE_NOT_FOUND;
    result = send_part(bytes, image_size(bytes, size + 1) ? size + 1 : 0, sent);
    free(bytes);
    return result;
}
