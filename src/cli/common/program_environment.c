#include "cli/common/program_environment.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "protocol/install.h"

// An empty entry would mean the current folder, so none is made.
static bool set_joined(const char *variable, const char *first, const char *second)
{
    first = first ? first : "";
    second = second ? second : "";
    char *value;
    if (asprintf(&value, "%s%s%s", first, *first && *second ? ":" : "", second) < 0) {
        log_error("cannot set %s: out of memory", variable);
        return false;
    }
    bool done = setenv(variable, value, true) == 0;
    free(value);
    return done;
}

static bool put_first(const char *variable, const char *entry)
{
    const char *list = getenv(variable);
    size_t length = strlen(entry);
    if (list && strncmp(list, entry, length) == 0 && (!list[length] || list[length] == ':'))
        return true;
    return set_joined(variable, entry, list);
}

static bool preload(const char *relative)
{
    const char *name = basename(relative);
    const char *preloaded = getenv("LD_PRELOAD");
    if (preloaded && strstr(preloaded, name))
        return true;
    char shim[PATH_MAX];
    // The loader splits this list at spaces too; it finds a bare name through LD_LIBRARY_PATH.
    return install_find(relative, shim) &&
           set_joined("LD_PRELOAD", preloaded, strchr(shim, ' ') ? name : shim) &&
           put_first("ASAN_OPTIONS", "verify_asan_link_order=0");
}

// A user namespace could supply a real node, but default containers forbid those, and they would
// change the ids that the program sees. See device_node_shim.c.
static bool provide_device_node(void)
{
    return access("/dev/nvidiactl", F_OK) == 0 || preload(CLIENT_FOLDER "/" DEVICE_NODE_SHIM);
}

bool program_environment_set(void)
{
    char folder[PATH_MAX];
    if (!install_find(CLIENT_FOLDER "/" DRIVER_SONAME, folder))
        return false;
    *strrchr(folder, '/') = '\0';
    if (strpbrk(folder, ":;")) {
        log_error("the loader cannot search %s; move culvert to a path without ':' or ';'", folder);
        return false;
    }
    // Triton and other run-time compilers link with -lcuda.
    return put_first("LD_LIBRARY_PATH", folder) && put_first("LIBRARY_PATH", folder) &&
           set_joined("TRITON_LIBCUDA_PATH", folder, NULL) &&
           preload(CLIENT_FOLDER "/" CUPTI_SHIM) && provide_device_node();
}
