#include "net/auth/state.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/settings.h"
#include "os/disk.h"

#define OTHER_FOLDER "name a folder of your own with --state"

const char *const cache_folder_names[CACHE_KINDS] = {"cache", "compiled"};

bool state_locate(const char *given, struct state *state, struct problem *problem)
{
    char named[PATH_MAX];
    char current[PATH_MAX];
    const char *xdg = getenv("XDG_STATE_HOME");
    const char *home = getenv("HOME");
    if (!given && setting_text(SETTING_STATE, named, sizeof named))
        given = named;
    char *folder = state->folder;
    int length = -1;
    if (given && given[0] == '/')
        length = snprintf(folder, STATE_FOLDER_BYTES, "%s", given);
    else if (given && getcwd(current, sizeof current))
        length = snprintf(folder, STATE_FOLDER_BYTES, "%s/%s", current, given);
    else if (!given && geteuid() == 0) // whatever sudo kept of the environment
        length = snprintf(folder, STATE_FOLDER_BYTES, "/var/lib/culvert");
    else if (!given && xdg && xdg[0] == '/')
        length = snprintf(folder, STATE_FOLDER_BYTES, "%s/culvert", xdg);
    else if (!given && home && home[0] == '/')
        length = snprintf(folder, STATE_FOLDER_BYTES, "%s/.local/state/culvert", home);
    if (length > 0 && length < STATE_FOLDER_BYTES)
        return true;
    *folder = '\0';
    return problem_set(problem, "%s; " OTHER_FOLDER,
                       length < 0 ? "there is no home or current folder for the server's state"
                                  : "the path of the state folder is too long");
}

void state_path(const struct state *state, const char *name, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s/%s", state->folder, name);
}

bool state_make_folder(const struct state *state, const char *name, char path[PATH_MAX],
                       struct problem *problem)
{
    state_path(state, name, path);
    for (char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        char kept = *end;
        *end = '\0';
        if (mkdir(path, S_IRWXU) != 0 && errno != EEXIST)
            return problem_set(problem, "cannot make %.300s: %s; " OTHER_FOLDER, path,
                               strerror(errno));
        *end = kept;
    }
    return true;
}

// What root writes for a server that runs as another user must stay readable to that user.
static int open_for_owner(const struct state *state, const char *path, int flags)
{
    struct stat folder;
    int file = open(path, flags | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file >= 0 && geteuid() == 0 && stat(state->folder, &folder) == 0 && folder.st_uid != 0 &&
        fchown(file, folder.st_uid, folder.st_gid) != 0) {
        close(file);
        return -1;
    }
    return file;
}

int state_lock(const struct state *state, struct problem *problem)
{
    char path[PATH_MAX];
    if (!state_make_folder(state, "", path, problem))
        return -1;
    state_path(state, "lock", path);
    int lock = open_for_owner(state, path, O_RDWR);
    if (lock < 0 && errno == EEXIST)
        lock = open(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC);
    if (lock >= 0 && flock(lock, LOCK_EX) == 0)
        return lock;
    problem_set(problem, "cannot lock %.300s: %s; " OTHER_FOLDER, path, strerror(errno));
    if (lock >= 0)
        close(lock);
    return -1;
}

static bool write_durably(int file, const char *bytes, size_t size)
{
    for (ssize_t written; size; bytes += written, size -= (size_t)written)
        if ((written = write(file, bytes, size)) < 0)
            return false;
    return fsync(file) == 0;
}

static bool write_and_rename(const struct state *state, const char *path, const void *bytes,
                             size_t size)
{
    char draft[PATH_MAX];
    state_path(state, "draft", draft);
    unlink(draft);
    int file = open_for_owner(state, draft, O_WRONLY);
    bool replaced = file >= 0 && write_durably(file, bytes, size) && rename(draft, path) == 0;
    int cause = errno;
    if (file >= 0)
        close(file);
    unlink(draft);
    errno = cause;
    return replaced;
}

bool state_replace(const struct state *state, const char *name, const void *bytes, size_t size,
                   struct problem *problem)
{
    char path[PATH_MAX];
    state_path(state, name, path);
    bool replaced = write_and_rename(state, path, bytes, size);
    for (size_t i = 0;
         i < COUNT_OF(cache_folder_names) && !replaced && (errno == ENOSPC || errno == EDQUOT);
         i++) {
        char cache[PATH_MAX];
        state_path(state, cache_folder_names[i], cache);
        log_warn("the disk is full, so the cache in %s is emptied", cache);
        disk_empty(cache);
        replaced = write_and_rename(state, path, bytes, size);
    }
    if (!replaced)
        problem_set(problem, "cannot write %.300s: %s; check the folder's owner and free space",
                    path, strerror(errno));
    int folder = open(state->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
    return replaced;
}
