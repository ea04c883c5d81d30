#include "server/state/run_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/numbers.h"

#define LOCK_FILE "lock" // its manager holds a lock on it; it is not empty while that one drains
#define CLIENT_FILE_BYTES (8 * KIB)
#define START_TIME_FIELD 22
#define RELIEF_POLLS 300
#define RELIEF_POLL_US 10000

static int parent = -1;
static int folder = -1;
static int lock = -1;
static char own_name[32];

static ssize_t read_text(int at, const char *name, char *text, size_t capacity)
{
    int file = openat(at, name, O_RDONLY | O_CLOEXEC);
    ssize_t size = file < 0 ? -1 : read(file, text, capacity - 1);
    text[size < 0 ? 0 : size] = '\0';
    if (file >= 0)
        close(file);
    return size;
}

bool process_line(int pid, char line[PROCESS_LINE_BYTES])
{
    char path[32];
    char facts[1024];
    char boot[40];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    read_text(AT_FDCWD, path, facts, sizeof facts);
    read_text(AT_FDCWD, "/proc/sys/kernel/random/boot_id", boot, sizeof boot);
    const char *field = strrchr(facts, ')'); // which ends the second
    if (!field || !field[1] || field[2] == 'Z' || field[2] == 'X')
        return false;
    for (int number = 2; field && number < START_TIME_FIELD; number++)
        field = strchr(field + 1, ' ');
    snprintf(line, PROCESS_LINE_BYTES, "%d %llu %.36s\n", pid,
             field ? strtoull(field, NULL, 10) : 0, boot);
    return true;
}

// Memory-backed places come first, since workers write to their accounts all the time.
static bool open_parent(void)
{
    const char *places[] = {geteuid() == 0 ? "/run" : getenv("XDG_RUNTIME_DIR"), "/tmp"};
    for (size_t i = 0; parent < 0 && i < COUNT_OF(places); i++) {
        char path[PATH_MAX];
        struct stat facts;
        if (!places[i] || *places[i] != '/')
            continue;
        snprintf(path, sizeof path, "%s/culvert-clients-%u", places[i], geteuid());
        mkdir(path, S_IRWXU);
        parent = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
        if (parent >= 0 && (fstat(parent, &facts) != 0 || facts.st_uid != geteuid() ||
                            facts.st_mode & (S_IRWXG | S_IRWXO))) {
            close(parent);
            parent = -1;
        }
    }
    return parent >= 0;
}

static void name_folder(const char *address)
{
    snprintf(own_name, sizeof own_name, "%016" PRIx64, hash_bytes(0, address, strlen(address)));
}

// The process that holds the lock, or zero.
static pid_t holder_of(int file)
{
    struct flock whole = {.l_type = F_WRLCK};
    return fcntl(file, F_GETLK, &whole) == 0 && whole.l_type != F_UNLCK ? whole.l_pid : 0;
}

void run_folder_relieve(const char *address)
{
    char path[64];
    struct stat facts;
    name_folder(address);
    snprintf(path, sizeof path, "%s/" LOCK_FILE, own_name);
    int file = open_parent() ? openat(parent, path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0)
        return;
    pid_t drainer = fstat(file, &facts) == 0 && facts.st_size ? holder_of(file) : 0;
    if (drainer > 0 && kill(drainer, SIGTERM) == 0)
        for (int poll = 0; poll < RELIEF_POLLS && holder_of(file); poll++)
            usleep(RELIEF_POLL_US);
    close(file);
}

static void for_each_name(int at, void (*visit)(int at, const char *name, void *argument),
                          void *argument)
{
    struct dirent **entries;
    int count = scandirat(at, ".", &entries, NULL, NULL);
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.')
            visit(at, entries[i]->d_name, argument);
        free(entries[i]);
    }
    if (count >= 0)
        free(entries);
}

static void remove_file(int at, const char *name, void *unused)
{
    (void)unused;
    unlinkat(at, name, 0);
}

struct census {
    void (*visit)(int worker, char *text);
    size_t alive;
};

static void count_if_alive(int at, const char *name, void *argument)
{
    struct census *census = argument;
    const char *suffix = strrchr(name, '.');
    char text[CLIENT_FILE_BYTES];
    char line[PROCESS_LINE_BYTES];
    if (!suffix || strcmp(suffix, CLIENT_FILE_SUFFIX) != 0)
        return;
    read_text(at, name, text, sizeof text);
    int worker = (int)strtol(text, NULL, 10);
    if (worker <= 0 || !process_line(worker, line) || strncmp(text, line, strlen(line)) != 0) {
        char account[NAME_MAX + 16];
        snprintf(account, sizeof account, "%.*s" ACCOUNT_FILE_SUFFIX, (int)(suffix - name), name);
        unlinkat(at, account, 0);
        unlinkat(at, name, 0);
        return;
    }
    census->alive++;
    if (census->visit)
        census->visit(worker, text + strlen(line));
}

// Returns the lock's file, or -1 if a manager has the folder.
static int take_lock(int at)
{
    struct stat facts;
    int file = openat(at, LOCK_FILE, O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file >= 0 && (fcntl(file, F_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0 ||
                      fstat(file, &facts) != 0 || !facts.st_nlink || ftruncate(file, 0) != 0)) {
        close(file);
        return -1;
    }
    return file;
}

static void remove_if_abandoned(int at, const char *name, void *unused)
{
    int other = openat(at, name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    int others_lock = other < 0 ? -1 : take_lock(other);
    struct census census = {0};
    if (others_lock >= 0) {
        for_each_name(other, count_if_alive, &census);
        if (!census.alive) {
            for_each_name(other, remove_file, unused);
            unlinkat(at, name, AT_REMOVEDIR);
        }
        close(others_lock);
    }
    if (other >= 0)
        close(other);
}

// Managers that start together take turns, so that none removes a folder that another is taking.
void run_folder_open(const char *address)
{
    name_folder(address);
    if (open_parent() && flock(parent, LOCK_EX) == 0) {
        for_each_name(parent, remove_if_abandoned, NULL);
        mkdirat(parent, own_name, S_IRWXU);
        folder = openat(parent, own_name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        lock = folder < 0 ? -1 : take_lock(folder);
        flock(parent, LOCK_UN);
    }
    if (lock >= 0)
        return;
    log_warn("a restarted server will not know of this one's clients: it has no folder of its own "
             "in /run, XDG_RUNTIME_DIR or /tmp; make one of them writable");
    if (folder >= 0)
        close(folder);
    folder = -1;
}

void run_folder_mark_draining(void)
{
    if (lock >= 0 && ftruncate(lock, 1) != 0)
        log_warn("a successor cannot tell that this server is draining: %s", strerror(errno));
}

void run_folder_close(bool clients_stay)
{
    if (folder < 0 || clients_stay)
        return;
    for_each_name(folder, remove_file, NULL);
    unlinkat(parent, own_name, AT_REMOVEDIR);
}

void *run_file_map(const char *name, size_t size, bool keeps_old, int *file)
{
    if (!keeps_old) // a worker that is still ending may have the old one mapped
        run_file_remove(name);
    *file = folder < 0 ? memfd_create("culvert-account", MFD_CLOEXEC)
                       : openat(folder, name, O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (*file < 0)
        return NULL;
    // A full disk must show now, and not as a fault later.
    int error = posix_fallocate(*file, 0, (off_t)size);
    void *memory =
        error ? MAP_FAILED : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, *file, 0);
    if (memory != MAP_FAILED)
        return memory;
    error = error ? error : errno;
    close(*file);
    errno = error;
    return NULL;
}

bool run_pipe_open(const char *name, int ends[2])
{
    const int flags = O_NONBLOCK | O_CLOEXEC;
    if (folder < 0 || (mkfifoat(folder, name, S_IRUSR | S_IWUSR) != 0 && errno != EEXIST))
        return pipe2(ends, flags) == 0;
    if ((ends[0] = openat(folder, name, O_RDONLY | flags)) < 0)
        return false;
    if ((ends[1] = openat(folder, name, O_WRONLY | flags)) < 0)
        close(ends[0]);
    return ends[1] >= 0;
}

void run_file_write(const char *name, const char *text)
{
    if (folder < 0)
        return;
    int file = openat(folder, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (file < 0 || write(file, text, strlen(text)) != (ssize_t)strlen(text))
        log_once(LOG_WARN, "a restarted server will not know of some clients: %s", strerror(errno));
    if (file >= 0)
        close(file);
}

void run_file_remove(const char *name)
{
    if (folder >= 0)
        unlinkat(folder, name, 0);
}

void run_folder_visit(void (*visit)(int worker, char *text))
{
    if (folder >= 0)
        for_each_name(folder, count_if_alive, &(struct census){visit, 0});
}
