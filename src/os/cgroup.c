#include "os/cgroup.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/numbers.h"

#define ROOT "/sys/fs/cgroup"
#define PATH_LIMIT 448

struct level {
    char folder[PATH_LIMIT];
    bool version_1;
};

// Prefers a version 1 hierarchy that has the controller, as the kernel does.
static bool own_level(const char *controller, struct level *level)
{
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file)
        return false;
    char line[PATH_LIMIT - 64];
    bool found = false;
    level->version_1 = false;
    while (!level->version_1 && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *names = strsep(&rest, ":");
        const char *path = strsep(&rest, "\n");
        if (!path)
            continue;
        bool unified = !*names;
        for (const char *name; (name = strsep(&names, ","));)
            level->version_1 |= strcmp(name, controller) == 0;
        if (unified || level->version_1) {
            snprintf(level->folder, sizeof level->folder, ROOT "/%s%s", unified ? "" : controller,
                     path);
            found = true;
        }
    }
    fclose(file);
    return found;
}

static bool go_up(struct level *level)
{
    char *slash = strrchr(level->folder, '/');
    *slash = '\0';
    return slash > level->folder + strlen(ROOT);
}

// The number that follows `label` at the start of a line, and `skip` other words.
static uint64_t number_in(const struct level *level, const char *name, const char *label, int skip)
{
    char text[PATH_LIMIT + 64];
    snprintf(text, sizeof text, "%s/%s", level->folder, name);
    FILE *file = fopen(text, "re");
    uint64_t number = UINT64_MAX;
    while (file && fgets(text, sizeof text, file)) {
        if (strncmp(text, label, strlen(label)) != 0)
            continue;
        char *word = text + strlen(label);
        while (skip-- && word)
            strsep(&word, " ");
        if (word && *word >= '0' && *word <= '9')
            number = strtoull(word, NULL, 10);
        break;
    }
    if (file)
        fclose(file);
    return number;
}

static uint64_t unreclaimable(const struct level *level)
{
    bool old = level->version_1;
    uint64_t private = number_in(level, "memory.stat", old ? "total_rss " : "anon ", 0);
    uint64_t shared = number_in(level, "memory.stat", old ? "total_shmem " : "shmem ", 0);
    return (private == UINT64_MAX ? 0 : private) + (shared == UINT64_MAX ? 0 : shared);
}

struct cgroup_memory cgroup_tightest_memory(void)
{
    struct cgroup_memory tightest = {.limit = UINT64_MAX};
    struct level level;
    for (bool more = own_level("memory", &level); more; more = go_up(&level)) {
        const char *name = level.version_1 ? "memory.limit_in_bytes" : "memory.max";
        uint64_t limit = number_in(&level, name, "", 0);
        if (limit > INT64_MAX / 2) // version 1 writes "none" as a number near 2^63
            continue;
        uint64_t used = min_u64(unreclaimable(&level), limit);
        if (limit - used < tightest.limit - tightest.unreclaimable) {
            tightest.limit = limit;
            tightest.unreclaimable = used;
            snprintf(tightest.file, sizeof tightest.file, "%s/%s", level.folder, name);
        }
    }
    return tightest;
}

uint64_t cgroup_core_quota(void)
{
    uint64_t cores = UINT64_MAX;
    struct level level;
    for (bool more = own_level("cpu", &level); more; more = go_up(&level)) {
        bool old = level.version_1;
        uint64_t quota = number_in(&level, old ? "cpu.cfs_quota_us" : "cpu.max", "", 0);
        if (quota == UINT64_MAX)
            continue;
        uint64_t period = number_in(&level, old ? "cpu.cfs_period_us" : "cpu.max", "", !old);
        cores = min_u64(cores, quota / max_u64(period, 1));
    }
    return cores;
}

uint64_t machine_available_memory(void)
{
    static const char label[] = "MemAvailable:";
    FILE *file = fopen("/proc/meminfo", "re");
    uint64_t available = UINT64_MAX;
    for (char line[128]; file && available == UINT64_MAX && fgets(line, sizeof line, file);)
        if (strncmp(line, label, strlen(label)) == 0)
            available = strtoull(line + strlen(label), NULL, 10) * KIB;
    if (file)
        fclose(file);
    return available;
}

static uint64_t least_above(const char *controller, const char *old_name, const char *name)
{
    uint64_t least = UINT64_MAX;
    struct level level;
    for (bool more = own_level(controller, &level); more; more = go_up(&level))
        least = min_u64(least, number_in(&level, level.version_1 ? old_name : name, "", 0));
    return least;
}

uint64_t machine_memory_limit(void)
{
    return min_u64((uint64_t)sysconf(_SC_PHYS_PAGES) * PAGE_BYTES,
                   least_above("memory", "memory.limit_in_bytes", "memory.max"));
}

uint64_t machine_thread_limit(void)
{
    const struct level kernel = {.folder = "/proc/sys/kernel"};
    struct rlimit own = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NPROC, &own);
    return min_u64(
        min_u64(number_in(&kernel, "threads-max", "", 0), number_in(&kernel, "pid_max", "", 0)),
        min_u64(own.rlim_cur, least_above("pids", "pids.max", "pids.max")));
}
