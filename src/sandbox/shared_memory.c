// The driver backs an interprocess event with a file from shm_open. All tenants' would lie side by
// side in /dev/shm, so a confined worker's go to a folder there that only its tenant can use. They
// cannot go to the cache: the driver pins them, which a disk's file system may refuse.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"
#include "sandbox/parts.h"
#include "sandbox/sandbox.h"

#define COMMON_FOLDER "/dev/shm"
#define DRIVER_PREFIX "cuda.shm." // then the user, the process and a count, in hexadecimal

static char folder_path[64] = COMMON_FOLDER;
static atomic_bool has_made_files;

static bool path_of(const char *name, char path[PATH_MAX])
{
    name += strspn(name, "/");
    errno = EINVAL;
    return *name && !strchr(name, '/') &&
           snprintf(path, PATH_MAX, "%s/%s", folder_path, name) < PATH_MAX;
}

__attribute__((visibility("default"))) int shm_open(const char *name, int flags, mode_t mode)
{
    char path[PATH_MAX];
    if (flags & O_CREAT)
        has_made_files = true;
    return path_of(name, path) ? open(path, flags | O_NOFOLLOW | O_CLOEXEC, mode) : -1;
}

__attribute__((visibility("default"))) int shm_unlink(const char *name)
{
    char path[PATH_MAX];
    return path_of(name, path) ? unlink(path) : -1;
}

// The name stays the same when the manager restarts. The operator chooses what goes into it.
int shared_memory_open(const struct account_terms *terms)
{
    uint64_t hash = hash_bytes(0, terms->cache_folder, strlen(terms->cache_folder));
    snprintf(folder_path, sizeof folder_path, COMMON_FOLDER "/culvert-%u-%016" PRIx64,
             terms->user ? terms->user : geteuid(),
             hash_bytes(hash, terms->tenant, strlen(terms->tenant)));
    int folder = identity_own_folder(folder_path, terms->user);
    if (folder < 0) {
        log_warn("tenant %s cannot share events between processes: %s: %s; remove it, or mount a "
                 "writable " COMMON_FOLDER,
                 terms->tenant, folder_path, strerror(errno));
        strcpy(folder_path, "/dev/null");
    }
    return folder;
}

static void remove_files(bool (*is_unwanted)(pid_t maker))
{
    DIR *folder = opendir(folder_path);
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (strncmp(entry->d_name, DRIVER_PREFIX, strlen(DRIVER_PREFIX)) != 0)
            continue;
        const char *dot = strchr(entry->d_name + strlen(DRIVER_PREFIX), '.');
        pid_t maker = dot ? (pid_t)strtol(dot + 1, NULL, 16) : 0;
        if (maker > 0 && is_unwanted(maker))
            unlinkat(dirfd(folder), entry->d_name, 0);
    }
    closedir(folder);
}

static bool is_self(pid_t maker)
{
    return maker == getpid();
}

static bool has_ended(pid_t maker)
{
    return is_self(maker) || (kill(maker, 0) != 0 && errno == ESRCH);
}

// Workers that were killed have left theirs.
void shared_memory_sweep(void)
{
    remove_files(has_ended);
}

void shared_memory_leave(void)
{
    if (has_made_files)
        remove_files(is_self);
}
