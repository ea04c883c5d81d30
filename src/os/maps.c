#include "os/maps.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// The kernel's struct procmap_query, since Linux 6.11.
struct map_query {
    uint64_t size, wanted, address, start, end, flags, page_size, offset, inode;
    uint32_t device[2], name_size, build_id_size;
    char *name, *build_id;
};

#define MAP_QUERY _IOWR('f', 17, struct map_query)

enum map_query_flag {
    IS_READABLE = 1,
    IS_WRITABLE = 2,
    IS_EXECUTABLE = 4,
    IS_SHARED = 8,
    COVERING_OR_NEXT = 16
};

static void parse_mapping(char *line, struct mapping *mapping)
{
    char *at;
    line[strcspn(line, "\n")] = '\0';
    mapping->start = strtoull(line, &at, 16);
    mapping->end = strtoull(at + 1, &at, 16);
    mapping->readable = at[1] == 'r';
    mapping->writable = at[2] == 'w';
    mapping->executable = at[3] == 'x';
    mapping->shared = at[4] == 's';
    mapping->offset = strtoull(at + 5, &at, 16);
    at += 1 + strcspn(at + 1, " "); // the device
    mapping->inode = strtoull(at, &at, 10);
    mapping->path = at + strspn(at, " ");
}

// Unlike the text, it need not pass over the mappings below. False if the text must be read from
// `*from` on.
static bool query_each(int file, uint64_t *from, maps_visitor *visit, void *argument)
{
    for (char name[PATH_MAX];;) {
        struct map_query got = {sizeof got, COVERING_OR_NEXT, *from, .name_size = sizeof name,
                                .name = name};
        if (ioctl(file, MAP_QUERY, &got) != 0)
            return errno == ENOENT;
        *from = got.end;
        if (!visit(&(struct mapping){got.start, got.end, got.offset, got.inode,
                                     got.flags & IS_READABLE, got.flags & IS_WRITABLE,
                                     got.flags & IS_EXECUTABLE, got.flags & IS_SHARED,
                                     got.name_size ? name : ""},
                   argument))
            return true;
    }
}

bool maps_walk_from(uint64_t from, maps_visitor *visit, void *argument)
{
    FILE *file = fopen("/proc/self/maps", "re");
    if (!file)
        return false;
    char *line = NULL;
    size_t capacity = 0;
    for (bool more = !from || !query_each(fileno(file), &from, visit, argument);
         more && getline(&line, &capacity, file) > 0;) {
        struct mapping mapping;
        parse_mapping(line, &mapping);
        more = mapping.end <= from || visit(&mapping, argument);
    }
    free(line);
    fclose(file);
    return true;
}

static int open_if_same(const char *path, const struct mapping *mapping, int flags)
{
    struct stat facts;
    if (stat(path, &facts) != 0 || !S_ISREG(facts.st_mode) || facts.st_ino != mapping->inode)
        return -1;
    return open(path, flags | O_CLOEXEC);
}

// Finds a deleted file or a memfd that the program still has open.
static int open_through_descriptor(const struct mapping *mapping, int flags)
{
    DIR *descriptors = opendir("/proc/self/fd");
    int file = -1;
    for (struct dirent *entry; descriptors && file < 0 && (entry = readdir(descriptors));) {
        char link[sizeof entry->d_name + 16];
        char target[512] = "";
        snprintf(link, sizeof link, "/proc/self/fd/%s", entry->d_name);
        if (readlink(link, target, sizeof target - 1) > 0 && strcmp(target, mapping->path) == 0)
            file = open_if_same(link, mapping, flags);
    }
    if (descriptors)
        closedir(descriptors);
    return file;
}

int mapping_open(const struct mapping *mapping, int flags)
{
    if (mapping->path[0] != '/')
        return -1;
    int file = open_if_same(mapping->path, mapping, flags);
    if (file < 0)
        file = open_through_descriptor(mapping, flags);
    if (file < 0) { // needs a capability that root has
        char path[64];
        snprintf(path, sizeof path, "/proc/self/map_files/%" PRIx64 "-%" PRIx64, mapping->start,
                 mapping->end);
        file = open_if_same(path, mapping, flags);
    }
    return file;
}

// A direct system call, since sanitizers would try to shadow terabytes.
static uint64_t map_no_access(struct span span, int placement)
{
    return (uint64_t)syscall(SYS_mmap, span.start, span.size, PROT_NONE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement, -1, 0);
}

bool hold_addresses(struct span span)
{
    uint64_t got = map_no_access(span, MAP_FIXED_NOREPLACE);
    if (got != span.start && got != (uint64_t)MAP_FAILED) // before Linux 4.17 it is only a hint
        syscall(SYS_munmap, got, span.size);
    return got == span.start;
}

void return_to_hold(struct span span)
{
    map_no_access(span, MAP_FIXED);
}
