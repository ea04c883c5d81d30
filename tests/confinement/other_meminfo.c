// Preloaded into a server, this has it read CULVERT_TEST_MEMINFO in place of /proc/meminfo.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((visibility("default"))) FILE *fopen(const char *path, const char *mode)
{
    __typeof__(fopen) *next = dlsym(RTLD_NEXT, "fopen");
    const char *other = getenv("CULVERT_TEST_MEMINFO");
    return next(other && strcmp(path, "/proc/meminfo") == 0 ? other : path, mode);
}
