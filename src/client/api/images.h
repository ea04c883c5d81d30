// Gets a module's image to the worker as parts of files.
#pragma once
#include "protocol/shapes.h"

struct sent_image {
    struct image_facts facts;
    struct image_part parts[IMAGE_PART_LIMIT];
};

// Takes a cubin, a fatbin, a fatbin wrapper or PTX.
CUresult image_send(const void *image, struct sent_image *sent);

// Of an image that was sent.
bool image_is_small_cubin(const void *image, const struct sent_image *sent);

// Returns the file's bytes and then a zero byte, for free(); NULL if it cannot be read.
char *read_whole_file(const char *path, size_t *size);

CUresult image_send_file(const char *path, struct sent_image *sent);
