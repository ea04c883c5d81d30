#include "cli/cdi/container_root.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#define DEPTH_LIMIT 128
#define LINK_LIMIT 40 // as the kernel's
#define DRAFT ".culvert-draft"
#define READABLE 0644

// The kernel follows nothing here. RESOLVE_IN_ROOT would do the same, but only from Linux 5.6.
struct walk {
    int steps[DEPTH_LIMIT]; // the root comes first, and stays open
    size_t depth;
    unsigned links;
    char rest[PATH_MAX];
};

struct descriptor_path {
    char text[32];
};

static struct descriptor_path path_of(int file)
{
    struct descriptor_path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", file);
    return path;
}

static void release(int file)
{
    int error = errno;
    if (file >= 0)
        close(file);
    errno = error;
}

static bool fail(int error)
{
    errno = error;
    return false;
}

static void climb_to(struct walk *walk, size_t depth)
{
    while (walk->depth > depth)
        release(walk->steps[walk->depth--]);
}

static bool follow_link(struct walk *walk, const char *target)
{
    char joined[PATH_MAX];
    if (++walk->links > LINK_LIMIT)
        return fail(ELOOP);
    if (snprintf(joined, sizeof joined, "%s/%s", target, walk->rest) >= PATH_MAX)
        return fail(ENAMETOOLONG);
    memcpy(walk->rest, joined, sizeof joined);
    if (*target == '/')
        climb_to(walk, 0);
    return true;
}

static bool take_step(struct walk *walk)
{
    char name[PATH_MAX];
    char target[PATH_MAX] = "";
    size_t length = strcspn(walk->rest, "/");
    snprintf(name, sizeof name, "%.*s", (int)length, walk->rest);
    const char *rest = walk->rest + length + strspn(walk->rest + length, "/");
    memmove(walk->rest, rest, strlen(rest) + 1);
    if (!*name || strcmp(name, ".") == 0)
        return true;
    if (strcmp(name, "..") == 0) {
        climb_to(walk, walk->depth - (walk->depth > 0));
        return true;
    }
    int folder = walk->steps[walk->depth];
    if (readlinkat(folder, name, target, sizeof target - 1) > 0)
        return follow_link(walk, target);
    if (walk->depth + 1 == DEPTH_LIMIT)
        return fail(ENAMETOOLONG);
    int next = openat(folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (next >= 0)
        walk->steps[++walk->depth] = next;
    return next >= 0;
}

// The kernel's own files are none of the image's, and the runtime still relies on them.
static bool is_ordinary(int file, unsigned type)
{
    struct stat facts;
    struct statfs system;
    if (fstat(file, &facts) != 0 || fstatfs(file, &system) != 0)
        return false;
    return ((facts.st_mode & S_IFMT) == type && system.f_type != PROC_SUPER_MAGIC &&
            system.f_type != SYSFS_MAGIC) ||
           fail(ENOENT);
}

int root_find(int root, const char *path, unsigned type)
{
    struct walk walk = {.steps = {root}};
    bool found = snprintf(walk.rest, sizeof walk.rest, "%s", path) < PATH_MAX || fail(ENAMETOOLONG);
    while (found && *walk.rest)
        found = take_step(&walk);
    int last = walk.steps[walk.depth];
    int file = found && is_ordinary(last, type) ? fcntl(last, F_DUPFD_CLOEXEC, 0) : -1;
    climb_to(&walk, 0);
    return file;
}

char *root_read(int root, const char *path, size_t limit, size_t *size)
{
    struct stat facts;
    int place = root_find(root, path, S_IFREG);
    int file = place < 0 ? -1 : open(path_of(place).text, O_RDONLY | O_CLOEXEC);
    bool fits =
        file >= 0 && fstat(file, &facts) == 0 && ((size_t)facts.st_size <= limit || fail(EFBIG));
    char *bytes = fits ? calloc(1, (size_t)facts.st_size + 1) : NULL;
    ssize_t length = bytes ? read(file, bytes, (size_t)facts.st_size) : -1;
    release(file);
    release(place);
    if (length < 0) {
        free(bytes);
        return NULL;
    }
    *size = (size_t)length;
    return bytes;
}

// The draft is made in the root itself, so the kernel will not move it into a volume.
bool root_replace(int root, const char *folder, const char *name, const void *bytes, size_t size)
{
    int parent = root_find(root, folder, S_IFDIR);
    if (parent < 0)
        return false;
    unlinkat(root, DRAFT, 0);
    int file = openat(root, DRAFT, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, READABLE);
    ssize_t written = file < 0 ? -1 : write(file, bytes, size);
    bool replaced = written >= 0 && ((size_t)written == size || fail(ENOSPC)) &&
                    fchmod(file, READABLE) == 0 && renameat(root, DRAFT, parent, name) == 0;
    int error = errno;
    if (!replaced && file >= 0)
        unlinkat(root, DRAFT, 0);
    release(file);
    release(parent);
    return replaced || fail(error);
}

bool root_cover(int root, const char *path, const char *source)
{
    struct stat under;
    struct stat over;
    int lower = root_find(root, path, S_IFREG);
    int upper = lower < 0 ? -1 : root_find(root, source, S_IFREG);
    bool covered = upper >= 0 && fstat(lower, &under) == 0 && fstat(upper, &over) == 0 &&
                   ((under.st_dev == over.st_dev && under.st_ino == over.st_ino) ||
                    mount(path_of(upper).text, path_of(lower).text, NULL, MS_BIND, NULL) == 0);
    release(upper);
    release(lower);
    return covered;
}
