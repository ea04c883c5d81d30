// The GPU's device nodes.
#include <glob.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/numbers.h"
#include "sandbox/parts.h"

#define MODULE_LOADER "/usr/bin/nvidia-modprobe"
#define MIG_CONFIGURATION "/dev/nvidia-caps/nvidia-cap1"

static const char *const patterns[] = {
    "/dev/nvidiactl",
    "/dev/nvidia[0-9]*",
    "/dev/nvidia-uvm*",
    "/dev/nvidia-nvlink",
    "/dev/nvidia-nvswitch*",
    "/dev/nvidia-caps/*",
    "/dev/nvidia-caps-imex-channels/*",
    "/dev/dxg", // WSL
};

// The first cuInit after a boot runs this set-user-id program, which a confined one cannot.
void devices_load_module(void)
{
    if (access("/dev/nvidia-uvm", F_OK) == 0 || access("/proc/driver/nvidia", F_OK) != 0)
        return;
    pid_t loader;
    char *arguments[] = {MODULE_LOADER, "-u", "-c", "0", NULL};
    if (posix_spawn(&loader, MODULE_LOADER, NULL, NULL, arguments, (char *[]){NULL}) == 0)
        waitpid(loader, NULL, 0);
}

void devices_each(void (*visit)(const char *path, const struct stat *facts, void *argument),
                  void *argument)
{
    for (size_t i = 0; i < COUNT_OF(patterns); i++) {
        glob_t found;
        if (glob(patterns[i], GLOB_NOSORT, NULL, &found) != 0)
            continue;
        struct stat facts;
        for (char **path = found.gl_pathv; *path; path++)
            if (strcmp(*path, MIG_CONFIGURATION) != 0 && stat(*path, &facts) == 0)
                visit(*path, &facts, argument);
        globfree(&found);
    }
}
