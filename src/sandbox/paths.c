// The files that a worker may use, as a Landlock ruleset.
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <link.h>
#include <linux/landlock.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"
#include "protocol/install.h"
#include "sandbox/parts.h"
#include "sandbox/support.h"

// Newer than the oldest headers that culvert builds with.
#define FIRST_RIGHTS ((1ULL << 13) - 1)
#define RIGHT_TO_MOVE (1ULL << 13)
#define RIGHT_TO_TRUNCATE (1ULL << 14)
#define RIGHT_TO_IOCTL (1ULL << 15)
#define TCP_BIND_AND_CONNECT 3
#define ABSTRACT_SOCKETS_AND_SIGNALS 3

struct handled {
    uint64_t files;
    uint64_t network;
    uint64_t scopes;
};

#define READ (LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR)
#define WRITE (READ | LANDLOCK_ACCESS_FS_WRITE_FILE | RIGHT_TO_TRUNCATE)
#define DRIVE (WRITE | RIGHT_TO_IOCTL)
#define OWN                                                                                        \
    (WRITE | LANDLOCK_ACCESS_FS_MAKE_REG | LANDLOCK_ACCESS_FS_MAKE_DIR |                           \
     LANDLOCK_ACCESS_FS_REMOVE_FILE | LANDLOCK_ACCESS_FS_REMOVE_DIR | RIGHT_TO_MOVE)

// Loading a library needs only READ.
static const struct {
    const char *pattern;
    uint64_t rights;
} fixed[] = {
    {"{,/usr,/usr/local}/{lib,lib64}", READ},
    {"/etc/{ld.so.cache,localtime,nvidia/nvidia-application-profiles-rc*}", READ},
    {"/usr/share/nvidia", READ},
    {TOOLKIT_LIBRARIES "/libcupti.so.*", READ},
    {"/dev/{null,zero}", WRITE},
    {"/dev/{random,urandom}", READ},
    {"/proc/self", READ},
    {"/proc/self/task", WRITE}, // cuInit fails if it cannot name its threads
    {"/proc/{cpuinfo,devices,meminfo,modules,version,driver/nvidia*}", READ},
    {"/proc/sys/{vm,kernel/osrelease}", READ},
    {"/sys/{devices,bus/pci,module/nvidia*,kernel/mm}", READ},
};

struct plan {
    int ruleset;
    uint64_t handled;
    int error;
};

static void allow_open(struct plan *plan, int file, uint64_t rights)
{
    struct stat facts;
    if (file < 0 || fstat(file, &facts) != 0)
        return;
    if (!S_ISDIR(facts.st_mode))
        rights &= ~LANDLOCK_ACCESS_FS_READ_DIR;
    struct landlock_path_beneath_attr rule = {rights & plan->handled, file};
    if (syscall(SYS_landlock_add_rule, plan->ruleset, LANDLOCK_RULE_PATH_BENEATH, &rule, 0) != 0)
        plan->error = errno;
}

static void allow(struct plan *plan, const char *path, uint64_t rights)
{
    int file = open(path, O_PATH | O_CLOEXEC);
    if (file < 0 && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
        plan->error = errno;
    allow_open(plan, file, rights);
    // A rule names an inode, and /proc makes a new one once memory pressure has evicted the name.
    if (file >= 0 && strncmp(path, "/proc/", strlen("/proc/")) != 0)
        close(file);
}

static void allow_matches(struct plan *plan, const char *pattern, uint64_t rights)
{
    glob_t found;
    if (glob(pattern, GLOB_BRACE | GLOB_NOSORT, NULL, &found) != 0)
        return;
    for (char **path = found.gl_pathv; *path; path++)
        allow(plan, *path, rights);
    globfree(&found);
}

static void allow_device(const char *path, const struct stat *facts, void *plan)
{
    if (S_ISCHR(facts->st_mode))
        allow(plan, path, DRIVE);
}

// Only the driver's libraries: the folder could be somebody's home.
static void allow_libraries_in(struct plan *plan, const char *folder, size_t length)
{
    char pattern[2 * PATH_MAX + 32];
    char *end = pattern;
    if (!length || length >= PATH_MAX)
        return;
    for (size_t i = 0; i < length; i++) {
        if (strchr("*?[]{},\\", folder[i]))
            *end++ = '\\';
        *end++ = folder[i];
    }
    strcpy(end, "/lib{cuda,cupti,nvidia-}*.so*");
    allow_matches(plan, pattern, READ);
}

// The driver loads its compilers when it first meets PTX.
static void allow_companions(struct plan *plan, void *const libraries[LIBRARY_COUNT])
{
    for (size_t i = 0; i < LIBRARY_COUNT; i++) {
        struct link_map *object;
        char path[PATH_MAX];
        if (libraries[i] && dlinfo(libraries[i], RTLD_DI_LINKMAP, &object) == 0 &&
            realpath(object->l_name, path))
            allow_libraries_in(plan, path, (size_t)(strrchr(path, '/') - path));
    }
    for (const char *at = getenv("LD_LIBRARY_PATH"); at && *at; at += strspn(at, ":;")) {
        size_t length = strcspn(at, ":;");
        allow_libraries_in(plan, at, length);
        at += length;
    }
}

// What usable_cores() reads. The rest of /sys/fs/cgroup describes other people's processes.
static void allow_core_quotas(struct plan *plan)
{
    static const char *const files[][2] = {
        {"", "cpu.max"}, {"/cpu", "cpu.cfs_quota_us"}, {"/cpu", "cpu.cfs_period_us"}};
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return;
    for (char line[PATH_MAX]; fgets(line, sizeof line, groups);) {
        char *group = strchr(line, '/');
        for (char *end = group ? strchr(group, '\n') : NULL; end; end = strrchr(group, '/')) {
            *end = '\0';
            for (size_t i = 0; i < COUNT_OF(files); i++) {
                char path[PATH_MAX + 64];
                snprintf(path, sizeof path, "/sys/fs/cgroup%s%s/%s", files[i][0], group,
                         files[i][1]);
                allow(plan, path, READ);
            }
        }
    }
    fclose(groups);
}

int paths_plan(int version, void *const libraries[LIBRARY_COUNT], int cache, int shared_memory)
{
    struct handled handled = {
        .files = FIRST_RIGHTS | (version >= LANDLOCK_WITH_MOVES ? RIGHT_TO_MOVE : 0) |
                 (version >= LANDLOCK_WITH_TRUNCATION ? RIGHT_TO_TRUNCATE : 0) |
                 (version >= LANDLOCK_WITH_IOCTL ? RIGHT_TO_IOCTL : 0),
        .network = version >= LANDLOCK_WITH_TCP ? TCP_BIND_AND_CONNECT : 0,
        .scopes = version >= LANDLOCK_WITH_SCOPES ? ABSTRACT_SOCKETS_AND_SIGNALS : 0,
    };
    struct plan plan = {
        .ruleset = (int)syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0),
        .handled = handled.files,
    };
    if (plan.ruleset < 0)
        return -1;
    for (size_t i = 0; libraries && i < COUNT_OF(fixed); i++)
        allow_matches(&plan, fixed[i].pattern, fixed[i].rights);
    if (libraries) {
        devices_each(allow_device, &plan);
        allow_companions(&plan, libraries);
    } else {
        allow_matches(&plan, "{/proc/self,/sys/devices/system/cpu,/sys/kernel/mm}", READ);
    }
    allow_core_quotas(&plan);
    allow_open(&plan, cache, OWN);
    allow_open(&plan, shared_memory, OWN);
    if (!plan.error)
        return plan.ruleset;
    close(plan.ruleset);
    errno = plan.error;
    return -1;
}

bool paths_restrict(int ruleset)
{
    return syscall(SYS_landlock_restrict_self, ruleset, 0) == 0 && close(ruleset) == 0;
}
