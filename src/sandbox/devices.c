// The GPU's device nodes.
#include <ctype.h>
#include <glob.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/text_file.h"
#include "sandbox/parts.h"

#define MODULE_LOADER "/usr/bin/nvidia-modprobe"
#define NODE_PREFIX "/dev/nvidia"
#define MINOR_LABEL "Device Minor:"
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

static bool list_may_name(const char *list, const char *uuid)
{
    for (size_t length; *(list += strspn(list, ", ")); list += length)
        if (length = strcspn(list, ", "),
            isdigit((unsigned char)*list) || strncasecmp(list, uuid, length) == 0)
            return true;
    return false;
}

// The kernel driver says which node each GPU has. A list that is not all GPUs' UUIDs cannot be
// matched with it, and forbids nothing.
static bool is_forbidden(const char *path)
{
    const char *allowed = getenv("CUDA_VISIBLE_DEVICES");
    const char *node = path + min_u64(strlen(path), strlen(NODE_PREFIX));
    glob_t found;
    if (!allowed || strncmp(allowed, "GPU-", 4) != 0 || strstr(allowed, "MIG-") ||
        !isdigit((unsigned char)*node) ||
        glob("/proc/driver/nvidia/gpus/*/information", GLOB_NOSORT, NULL, &found) != 0)
        return false;
    bool forbidden = false;
    for (char **each = found.gl_pathv; *each; each++) {
        char *text = text_file_read(*each, 16 * KIB);
        const char *minor = text ? strstr(text, MINOR_LABEL) : NULL;
        const char *uuid = text ? strstr(text, "GPU-") : NULL;
        if (minor && uuid && isxdigit((unsigned char)uuid[4]) &&
            strtol(minor + strlen(MINOR_LABEL), NULL, 10) == strtol(node, NULL, 10))
            forbidden = !list_may_name(allowed, uuid);
        free(text);
    }
    globfree(&found);
    return forbidden;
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
            if (strcmp(*path, MIG_CONFIGURATION) != 0 && !is_forbidden(*path) &&
                stat(*path, &facts) == 0)
                visit(*path, &facts, argument);
        globfree(&found);
    }
}
