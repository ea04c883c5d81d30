// The createContainer hook. It runs in the container's mount namespace, after the spec's mounts and
// before the change of root, and starts no program.
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/cdi/cdi.h"
#include "cli/cdi/container_root.h"
#include "cli/cdi/loader_cache.h"

#define CONFIG_BYTES_LIMIT (16 * MIB)
#define CACHE_NAME "ld.so.cache"
#define CACHE_PATH "/etc/" CACHE_NAME
#define PRELOAD_NAME "ld.so.preload"
#define PRELOAD_PATH "/etc/" PRELOAD_NAME
#define PRELOAD_BYTES_LIMIT (64 * KIB)
#define SEARCH_VARIABLE "LD_LIBRARY_PATH="
#define ONLY_FOR_RUNTIMES "only a container runtime runs `culvert cdi hook`"

// Entry points of NVIDIA's images may add these to LD_LIBRARY_PATH later.
#define COMPAT_FOLDERS "/usr/local/cuda/compat:/usr/local/cuda/compat/lib.real"

// clang-format off
#define LIBRARY(name) {name, CDI_LIBRARIES "/" name}
// clang-format on

static const struct library {
    const char *name;
    const char *path;
} libraries[] = {LIBRARY(DRIVER_SONAME), LIBRARY("libcuda.so"), LIBRARY(NVML_SONAME),
                 LIBRARY("libnvidia-ml.so")};

_Static_assert(COUNT_OF(libraries) <= CACHE_ADDITION_LIMIT, "the cache has room for them");

// Runtimes may write numbers beyond 63 bits, as for limits.
static json_t *parse(char *text)
{
    json_t *parsed = text ? json_loads(text, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, NULL) : NULL;
    free(text);
    return parsed;
}

static int open_bundle(struct problem *problem)
{
    char *text = isatty(STDIN_FILENO) ? NULL : calloc(1, CONFIG_BYTES_LIMIT + 1);
    if (text)
        fread(text, 1, CONFIG_BYTES_LIMIT, stdin);
    json_t *state = parse(text);
    const char *path = json_string_value(json_object_get(state, "bundle"));
    int bundle = path ? open(path, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
    if (!path)
        problem_set(problem, "standard input is not a container's state; " ONLY_FOR_RUNTIMES);
    else if (bundle < 0)
        problem_set(problem,
                    "cannot open the bundle %.300s: %m; let the container's root user search the "
                    "folders above it",
                    path);
    json_decref(state);
    return bundle;
}

static int open_root(int bundle, const json_t *config, struct problem *problem)
{
    const char *path = json_string_value(json_object_get(json_object_get(config, "root"), "path"));
    int root = path ? openat(bundle, path, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
    int library = root < 0 ? -1 : root_find(root, libraries[0].path, S_IFREG);
    if (!path)
        problem_set(problem, "the bundle's config.json names no root; " ONLY_FOR_RUNTIMES);
    else if (library < 0)
        problem_set(problem,
                    "cannot find %s under %.200s: %m; generate the spec again, or use bind mounts "
                    "if this runtime's hooks cannot see a container's mounts",
                    libraries[0].path, path);
    if (library >= 0) {
        close(library);
        return root;
    }
    if (root >= 0)
        close(root);
    return -1;
}

// An image's own driver library could only look for a GPU that is not there.
static bool hide(int root, const char *path, const struct library *library, struct problem *problem)
{
    int rival = root_find(root, path, S_IFREG);
    if (rival < 0)
        return true;
    close(rival);
    return root_cover(root, path, library->path) ||
           problem_set(problem, "cannot hide the image's %.300s: %m; remove it from the image",
                       path);
}

static bool hide_in_folders(int root, char *list, struct problem *problem)
{
    for (const char *folder; (folder = strsep(&list, ":;"));)
        for (size_t i = 0; *folder == '/' && i < COUNT_OF(libraries); i++) {
            char path[PATH_MAX];
            if (snprintf(path, sizeof path, "%s/%s", folder, libraries[i].name) < PATH_MAX &&
                !hide(root, path, &libraries[i], problem))
                return false;
        }
    return true;
}

// The loader searches these folders before it reads the cache.
static bool hide_on_search_path(int root, const json_t *config, struct problem *problem)
{
    bool hidden = hide_in_folders(root, (char[]){COMPAT_FOLDERS}, problem);
    const json_t *variables = json_object_get(json_object_get(config, "process"), "env");
    for (size_t i = 0; hidden && i < json_array_size(variables); i++) {
        const char *value = json_string_value(json_array_get(variables, i));
        char *variable = value ? strdup(value) : NULL;
        if (variable && strncmp(variable, SEARCH_VARIABLE, strlen(SEARCH_VARIABLE)) == 0)
            hidden = hide_in_folders(root, variable + strlen(SEARCH_VARIABLE), problem);
        free(variable);
    }
    return hidden;
}

// They would return to the cache when the container runs ldconfig.
static bool hide_cached(int root, const struct cache *cache, struct problem *problem)
{
    for (const struct cache_entry *at = cache->entries; at < cache->entries + cache->count; at++)
        for (size_t i = 0; i < COUNT_OF(libraries); i++)
            if (cache_entry_is(at, libraries[i].name) &&
                !hide(root, at->path, &libraries[i], problem))
                return false;
    return true;
}

static bool cover_with(int root, const char *path, const char *bytes, size_t size)
{
    int scratch = root_find(root, CDI_SCRATCH, S_IFDIR);
    if (scratch < 0)
        return false;
    bool written = root_replace(scratch, "/", basename(path), bytes, size);
    close(scratch);
    char source[PATH_MAX];
    snprintf(source, sizeof source, CDI_SCRATCH "/%s", basename(path));
    return written && root_cover(root, path, source);
}

// A mount is the second choice, since the container's ldconfig cannot replace one.
static bool store_cache(int root, const char *bytes, size_t size)
{
    static const char folders[] = CDI_LIBRARIES "\n";
    mkdirat(root, "etc", 0755);
    if (root_replace(root, "/etc", CACHE_NAME, bytes, size)) {
        root_replace(root, "/etc/ld.so.conf.d", "00-culvert.conf", folders, strlen(folders));
        return true;
    }
    return cover_with(root, CACHE_PATH, bytes, size);
}

static bool add_libraries(int root, struct cache *cache, struct problem *problem)
{
    for (size_t i = 0; i < COUNT_OF(libraries); i++)
        cache_set(cache, libraries[i].name, libraries[i].path);
    size_t size;
    char *bytes = cache_compose(cache, &size);
    bool stored = (bytes && store_cache(root, bytes, size)) ||
                  problem_set(problem, "cannot replace the container's " CACHE_PATH
                                       ": %m; give the image that file, or a writable /etc");
    free(bytes);
    return stored;
}

static bool update_cache(int root, struct problem *problem)
{
    size_t size = 0;
    char *bytes = root_read(root, CACHE_PATH, CACHE_BYTES_LIMIT, &size);
    if (!bytes && errno != ENOENT)
        return problem_set(problem, "cannot read the image's " CACHE_PATH
                                    ": %m; remove it, or run ldconfig when building the image");
    struct cache cache;
    bool updated = cache_parse(bytes ? bytes : "", size, &cache)
                       ? hide_cached(root, &cache, problem) && add_libraries(root, &cache, problem)
                       : problem_set(problem, "there is no memory for " CACHE_PATH "; free some");
    cache_free(&cache);
    free(bytes);
    return updated;
}

// The list is mounted, so an image that is made from this container does not name a missing file.
// Only profilers need it, so a root that cannot take it is no failure.
static void preload_cupti(int root)
{
    size_t size;
    char *own = root_read(root, PRELOAD_PATH, PRELOAD_BYTES_LIMIT, &size);
    if (!own && (errno != ENOENT || !root_replace(root, "/etc", PRELOAD_NAME, "", 0)))
        return;
    char *list;
    int length = asprintf(&list, "%s\n" CDI_LIBRARIES "/" CUPTI_SHIM "\n", own ? own : "");
    if (length >= 0) {
        cover_with(root, PRELOAD_PATH, list, (size_t)length);
        free(list);
    }
    free(own);
}

bool cdi_hook(struct problem *problem)
{
    int bundle = open_bundle(problem);
    if (bundle < 0)
        return false;
    size_t size;
    char *text = root_read(bundle, "config.json", CONFIG_BYTES_LIMIT, &size);
    if (!text)
        problem_set(problem, "cannot read the bundle's config.json: %m; " ONLY_FOR_RUNTIMES);
    bool was_read = text;
    json_t *config = parse(text);
    int root = was_read ? open_root(bundle, config, problem) : -1;
    bool done =
        root >= 0 && hide_on_search_path(root, config, problem) && update_cache(root, problem);
    if (done)
        preload_cupti(root);
    if (root >= 0)
        close(root);
    close(bundle);
    json_decref(config);
    return done;
}
