// A container's files, seen from a hook that still has the host's root and privileges. The image is
// not trusted. Failures set errno.
#pragma once
#include <stdbool.h>
#include <stddef.h>

// Finds a path as the container will: neither ".." nor any link leads out of `root`. Returns an
// O_PATH descriptor of a regular file or a folder, as `type` asks (S_IFREG, S_IFDIR), or -1.
int root_find(int root, const char *path, unsigned type);

// A regular file's contents, with a zero after them, for the caller to free.
char *root_read(int root, const char *path, size_t limit, size_t *size);

// Replaces a file in one step. It refuses a folder that is mounted from elsewhere.
bool root_replace(int root, const char *folder, const char *name, const void *bytes, size_t size);

// Mounts one regular file over another, unless they are the same.
bool root_cover(int root, const char *path, const char *source);
