// Preloaded by `culvert run` where there is no /dev/nvidiactl. JAX ignores CUDA unless stat() finds
// that path, so here it does: as an empty file that nobody may open, not as a device. open() still
// fails, so no library comes to believe that it can talk to the kernel's driver.
//
// This library is last in LD_PRELOAD, so it can make the system call itself and needs no dlsym().
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

_Static_assert(sizeof(struct stat) == sizeof(struct stat64), "both are the kernel's layout");

static int stat_with_node(const char *path, void *facts)
{
    int before = errno;
    int status = (int)syscall(SYS_newfstatat, AT_FDCWD, path, facts, 0);
    if (status == 0 || errno != ENOENT || strcmp(path, "/dev/nvidiactl") != 0)
        return status;
    *(struct stat *)facts = (struct stat){.st_mode = S_IFREG, .st_nlink = 1, .st_blksize = 4096};
    errno = before;
    return 0;
}

// The C library and AddressSanitizer chose these names.
EXPORT int stat(const char *restrict path, struct stat *restrict facts)
{
    return stat_with_node(path, facts);
}

EXPORT int stat64(const char *restrict path, struct stat64 *restrict facts)
{
    return stat_with_node(path, facts);
}

// Programs built against glibc before 2.33 call these two.
EXPORT int __xstat(int layout, const char *path, struct stat *facts)
{
    (void)layout;
    return stat_with_node(path, facts);
}

EXPORT int __xstat64(int layout, const char *path, struct stat64 *facts)
{
    (void)layout;
    return stat_with_node(path, facts);
}

// AddressSanitizer refuses to start behind a preloaded library, lest that replace malloc. `culvert
// run` says the same in ASAN_OPTIONS; this covers programs whose launcher overwrites the variable.
EXPORT const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}
