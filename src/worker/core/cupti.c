#include "worker/core/cupti.h"

#include <dlfcn.h>
#include <glob.h>
#include <stdio.h>

#include "protocol/install.h"
#include "sandbox/sandbox.h"
#include "worker/core/driver.h"
#include "worker/core/status.h"

struct cupti cupti;

static void *open_beside_driver(const char *name)
{
    Dl_info driver_file;
    const char *slash =
        dladdr(native_driver->cuInit, &driver_file) ? strrchr(driver_file.dli_fname, '/') : NULL;
    if (!slash)
        return NULL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/%s", (int)(slash - driver_file.dli_fname),
             driver_file.dli_fname, name);
    return dlopen(sandbox_path_to(path), RTLD_LAZY);
}

static void *open_in_toolkit(const char *name)
{
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, TOOLKIT_LIBRARIES "/%s", name);
    glob_t found;
    if (glob(pattern, GLOB_BRACE, NULL, &found) != 0)
        return NULL;
    void *library = dlopen(found.gl_pathv[0], RTLD_LAZY);
    globfree(&found);
    return library;
}

bool cupti_load(struct problem *problem)
{
    char name[32];
    snprintf(name, sizeof name, "libcupti.so.%d", status->driver_version / 1000);
    void *library = open_beside_driver(name);
    library = library ? library : dlopen(name, RTLD_LAZY);
    library = library ? library : open_in_toolkit(name);
    if (!library)
        return problem_set(problem, "the server has no %s; " CUPTI_REMEDY, name);
#define FIND(function)                                                                             \
    if (!(cupti.function = dlsym(library, #function)))                                             \
        return problem_set(problem, "the server's %s lacks " #function "; " CUPTI_REMEDY, name);
    CUPTI_CALLS(FIND)
    return true;
}
