#include "sandbox/sandbox.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"
#include "os/disk.h"
#include "sandbox/parts.h"
#include "sandbox/support.h"

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define BALLAST_BYTES PAGE_BYTES // they allow mappings only near the top
#else
#define BALLAST_BYTES (2048 * GIB)
#endif

static int driver_folder = -1;
static bool has_compile_cache; // as its current folder

// A worker must be able to map at its client's addresses, so the ballast pushes the libraries below
// where programs have their memory. The caller's own dlopen reports a failure.
static void preload(const char *const names[LIBRARY_COUNT], void *libraries[LIBRARY_COUNT])
{
    void *ballast =
        mmap(NULL, BALLAST_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (size_t i = 0; i < LIBRARY_COUNT; i++)
        libraries[i] = names[i] ? dlopen(names[i], RTLD_LAZY | RTLD_LOCAL) : NULL;
    if (ballast != MAP_FAILED)
        munmap(ballast, BALLAST_BYTES);
}

static void keep_driver_folder(void *driver)
{
    char path[PATH_MAX];
    if (driver && dlinfo(driver, RTLD_DI_ORIGIN, path) == 0)
        driver_folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

const char *sandbox_path_to(const char *cuda)
{
    static char path[PATH_MAX];
    if (driver_folder < 0 || access(cuda, R_OK) == 0)
        return cuda;
    snprintf(path, sizeof path, "/proc/self/fd/%d/%s", driver_folder, basename(cuda));
    return path;
}

// Landlock and capabilities bind only the calling thread and its later ones.
static bool is_only_thread(void)
{
#ifdef __SANITIZE_THREAD__
    return true; // it may have one of its own
#else
    struct stat facts;
    return stat("/proc/self/task", &facts) != 0 || facts.st_nlink <= 3; // two, and one a thread
#endif
}

static int open_cache(const struct account_terms *terms)
{
    int cache = *terms->cache_folder ? identity_own_folder(terms->cache_folder, terms->user) : -1;
    if (cache < 0 && *terms->cache_folder)
        log_warn("tenant %s has no cache: %s: %s; remove it or mend its permissions", terms->tenant,
                 terms->cache_folder, strerror(errno));
    return cache;
}

static bool fail(struct problem *problem, const char *step)
{
    return problem_set(problem,
                       "it cannot confine its worker (%s: %s); if its clients are trusted, start "
                       "it with --no-confine",
                       step, strerror(errno));
}

// The driver evicts from its cache by itself. Counting the files takes a while, so that is done
// after the worker's client has gone, or if it never was.
static void size_compile_cache(const char *folder)
{
    _Atomic uint64_t *used = &own_ledger->cache_bytes[CACHE_COMPILED];
    if ((has_compile_cache = folder) && !*used)
        *used = disk_usage_of(".");
    uint64_t room = folder ? min_u64(disk_room_for_cache("."), own_ledger->cache_limit) : 0;
    environment_name_cache(folder, min_u64(own_ledger->cache_limit, min_u64(*used, TIB) + room));
}

void sandbox_leave(void)
{
    shared_memory_leave();
    if (has_compile_cache)
        own_ledger->cache_bytes[CACHE_COMPILED] = disk_usage_of(".");
}

bool confine(const struct account_terms *terms, const char *cuda, const char *nvml,
             struct problem *problem)
{
    if (!terms->confined)
        return true;
    const bool uses_gpu = !terms->is_gateway;
    void *libraries[LIBRARY_COUNT];
    environment_scrub();
    if (uses_gpu) {
        devices_load_module();
        preload((const char *[]){cuda, nvml}, libraries);
        keep_driver_folder(libraries[0]);
    }
    errno = EBUSY;
    if (!is_only_thread())
        return fail(problem, "a library has started a thread");

    int landlock = landlock_version();
    int cache = open_cache(terms);
    int shared_memory = uses_gpu ? shared_memory_open(terms) : -1;
    int ruleset =
        landlock ? paths_plan(landlock, uses_gpu ? libraries : NULL, cache, shared_memory) : -1;
    if (landlock && ruleset < 0)
        return fail(problem, "Landlock");
    if (!identity_drop(terms->user, uses_gpu))
        return fail(problem, "dropping privileges");
    if ((cache < 0 ? chdir("/") : fchdir(cache)) != 0)
        return fail(problem, "changing folder");
    if (uses_gpu) {
        size_compile_cache(cache < 0 ? NULL : terms->cache_folder);
        shared_memory_sweep();
    }
    if (cache >= 0)
        close(cache);
    // Landlock already keeps workers out of each other, and the server's user may debug its own.
    identity_forbid_dumps(terms->user || !landlock);
    if (landlock && !paths_restrict(ruleset))
        return fail(problem, "Landlock");
    return (denials_catch() && system_calls_restrict(terms->user)) || fail(problem, "seccomp");
}
