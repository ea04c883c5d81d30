#include "os/shared_file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

uint64_t shared_file_size_limit(void)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : UINT64_MAX;
}

int shared_file_create(const char *name, uint64_t size)
{
    if (size > shared_file_size_limit()) {
        errno = EFBIG; // ftruncate would raise SIGXFSZ
        return -1;
    }
    int file = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (file < 0)
        return -1;
    if (ftruncate(file, (off_t)size) != 0 ||
        fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
        int cause = errno;
        close(file);
        errno = cause;
        return -1;
    }
    return file;
}

void *shared_file_map(int file, uint64_t offset, uint64_t size)
{
    struct stat facts;
    int seals = fcntl(file, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(file, &facts) != 0 ||
        offset > (uint64_t)facts.st_size || size > (uint64_t)facts.st_size - offset)
        return NULL;
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, (off_t)offset);
    return memory == MAP_FAILED ? NULL : memory;
}

void *shared_file_map_aligned(int file, uint64_t offset, size_t size)
{
    size_t slack = size < HUGE_PAGE_BYTES ? 0 : HUGE_PAGE_BYTES - PAGE_BYTES;
    char *room = mmap(NULL, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    size_t lead = slack ? -(uintptr_t)room % HUGE_PAGE_BYTES : 0;
    void *pages = mmap(room + lead, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file,
                       (off_t)offset);
    if (pages == MAP_FAILED && errno == EACCES)
        pages = mmap(room + lead, size, PROT_READ, MAP_SHARED | MAP_FIXED, file, (off_t)offset);
    if (pages == MAP_FAILED)
        lead = slack + size;
    if (lead)
        munmap(room, lead);
    if (lead < slack)
        munmap(room + lead + size, slack - lead);
    return pages == MAP_FAILED ? NULL : pages;
}
