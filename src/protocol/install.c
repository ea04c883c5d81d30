#include "protocol/install.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"

bool install_path(const char *relative, char path[PATH_MAX])
{
    char root[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", root, sizeof root - 1);
    if (length < 0) {
        log_error("cannot find culvert's files: /proc/self/exe: %s; mount /proc", strerror(errno));
        return false;
    }
    root[length] = '\0';
    for (int level = 0; level < 2; level++) {
        char *slash = strrchr(root, '/');
        if (slash)
            *slash = '\0';
    }
    if (snprintf(path, PATH_MAX, "%s/%s", root, relative) >= PATH_MAX) {
        log_error("the path of culvert's folder is too long; move it to a shorter one");
        return false;
    }
    return true;
}

static bool is_for_server(const char *relative)
{
    return strcmp(relative, CUDA_WORKER) == 0 || strcmp(relative, NVML_WORKER) == 0 ||
           strncmp(relative, SIM_FOLDER, strlen(SIM_FOLDER)) == 0;
}

static const char *remedy_for(const char *relative)
{
    if (is_for_server(relative))
        return "install culvert's server (the package culvert-server, or `make install`), and keep "
               "bin, lib and libexec side by side";
    return "build or install culvert again, and keep bin, lib and libexec side by side";
}

bool install_find(const char *relative, char path[PATH_MAX])
{
    if (!install_path(relative, path))
        return false;
    if (access(path, F_OK) == 0)
        return true;
    log_error("cannot use %s: %s; %s", path, strerror(errno), remedy_for(relative));
    return false;
}

static bool is_client_folder(const char *folder)
{
    char shim[PATH_MAX];
    snprintf(shim, sizeof shim, "%s/" DEVICE_NODE_SHIM, *folder ? folder : ".");
    return access(shim, F_OK) == 0;
}

static bool is_shim(const char *library)
{
    return strcmp(basename(library), DEVICE_NODE_SHIM) == 0 ||
           strcmp(basename(library), CUPTI_SHIM) == 0;
}

static bool drop_entries(const char *variable, const char *separators,
                         bool (*unwanted)(const char *entry))
{
    const char *value = getenv(variable);
    if (!value)
        return false;
    bool dropped = false;
    char *entries = strdup(value);
    char *kept = calloc(1, strlen(value) + 2);
    if (entries && kept) {
        char *end = kept;
        char *rest = entries;
        for (const char *entry; (entry = strsep(&rest, separators));)
            if (unwanted(entry))
                dropped = true;
            else
                end = stpcpy(stpcpy(end, ":"), entry);
        if (dropped)
            dropped = (end == kept ? unsetenv(variable) : setenv(variable, kept + 1, true)) == 0;
    }
    free(entries);
    free(kept);
    return dropped;
}

bool environment_drop_client(void)
{
    bool searched = drop_entries("LD_LIBRARY_PATH", ":;", is_client_folder);
    return drop_entries("LD_PRELOAD", ": ", is_shim) || searched;
}
