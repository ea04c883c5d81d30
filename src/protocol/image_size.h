// The driver takes a module's image with no length, so its size comes from its own headers.
#pragma once
#include "base/numbers.h"

#define IMAGE_SIZE_LIMIT (16 * GIB)
#define REMOTE_IMAGE_SIZE_LIMIT (2 * GIB)
#define SMALL_IMAGE_BYTES (64 * KIB) // sending one takes less than asking whether it is cached

// The size of a cubin, a fatbin, or PTX with its zero byte. It reads no more than `bound` bytes,
// and returns 0 if the image does not lie within them.
size_t image_size(const void *image, size_t bound);
