#include "cli/common/local_driver.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "protocol/install.h"

#define LOAD_TIMEOUT_S 30

struct search {
    const char *name;
    char path[PATH_MAX];
    char problem[PROBLEM_BYTES];
};

void leave_client_environment(char **argv)
{
    char program[PATH_MAX];
    if (environment_drop_client() && realpath("/proc/self/exe", program))
        execv(program, argv);
}

static void load(void *data)
{
    struct search *search = data;
    struct link_map *loaded;
    void *library = dlopen(search->name, RTLD_LAZY);
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &loaded) != 0)
        snprintf(search->problem, sizeof search->problem, "%s", dlerror());
    else
        snprintf(search->path, sizeof search->path, "%s", loaded->l_name);
}

bool local_library_find(const char *name, char path[PATH_MAX], char problem[PROBLEM_BYTES])
{
    struct search search = {.name = name};
    if (!child_call(load, &search, sizeof search, LOAD_TIMEOUT_S, problem))
        return false;
    memcpy(path, search.path, PATH_MAX);
    memcpy(problem, search.problem, PROBLEM_BYTES);
    return *path != '\0';
}
