#include "os/process.h"
#include "base/clock.h"
#include "base/numbers.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void descriptor_silence(int descriptor)
{
    int nowhere = open("/dev/null", O_RDWR);
    if (nowhere >= 0 && nowhere != descriptor) {
        dup2(nowhere, descriptor);
        close(nowhere);
    }
}

void descriptors_tidy(int kept)
{
    for (int standard = 0; standard <= STDERR_FILENO; standard++)
        if (fcntl(standard, F_GETFD) < 0)
            descriptor_silence(standard);
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        int descriptor = (int)strtol(entry->d_name, NULL, 10);
        if (descriptor > STDERR_FILENO && descriptor != kept && descriptor != dirfd(folder))
            close(descriptor);
    }
    closedir(folder);
}

void process_name(pid_t pid, char name[PROCESS_NAME_BYTES])
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/comm", pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = file < 0 ? -1 : read(file, name, PROCESS_NAME_BYTES);
    name[got > 0 ? got - 1 : 0] = '\0'; // in place of the newline
    if (file >= 0)
        close(file);
}

struct pid_depth pid_depth_of(pid_t pid)
{
    static const char label[] = "NSpid:";
    struct pid_depth place = {0};
    char text[512];
    struct stat facts;
    snprintf(text, sizeof text, "/proc/%d/ns/pid", pid);
    if (stat(text, &facts) == 0)
        place.innermost = facts.st_ino;
    snprintf(text, sizeof text, "/proc/%d/status", pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return place;
    while (!place.depth && fgets(text, sizeof text, file)) {
        char *at = text + strlen(label);
        if (strncmp(text, label, strlen(label)) == 0)
            for (unsigned long id; (id = strtoul(at, &at, 10)); place.depth++)
                place.own_id = (unsigned)id;
    }
    fclose(file);
    if (!place.depth) // a sandbox's /proc may lack the line
        place = (struct pid_depth){1, (unsigned)pid, place.innermost};
    return place;
}

static FILE *open_entry(pid_t pid, const char *name)
{
    char path[64];
    if (pid)
        snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    else
        snprintf(path, sizeof path, "/proc/self/%s", name);
    return fopen(path, "re");
}

pid_t process_tracer(void)
{
    static const char label[] = "TracerPid:";
    pid_t tracer = 0;
    FILE *file = open_entry(0, "status");
    for (char line[256]; file && fgets(line, sizeof line, file);)
        if (strncmp(line, label, strlen(label)) == 0)
            tracer = (pid_t)strtol(line + strlen(label), NULL, 10);
    if (file)
        fclose(file);
    return tracer;
}

struct process_usage process_usage_of(pid_t pid)
{
    struct process_usage usage = {0};
    FILE *file = open_entry(pid, "status");
    for (char line[256]; file && fgets(line, sizeof line, file);) {
        char *value = line;
        const char *name = strsep(&value, ":");
        uint64_t number = value ? strtoull(value, NULL, 10) : 0;
        if (strcmp(name, "RssAnon") == 0 || strcmp(name, "VmSwap") == 0)
            usage.private_bytes += number * KIB;
        else if (strcmp(name, "RssShmem") == 0)
            usage.shared_bytes = number * KIB;
        else if (strcmp(name, "Threads") == 0)
            usage.threads = number;
    }
    if (file)
        fclose(file);
    return usage;
}

struct surroundings {
    uint64_t root;  // a hash of its device and its path there
    uint64_t mount; // of the root, which each mount namespace numbers anew
    uint64_t users;
    unsigned pid_depth;
};

static struct surroundings surroundings_of(pid_t pid)
{
    struct surroundings found = {.pid_depth = pid_depth_of(pid).depth};
    char *line = NULL;
    size_t capacity = 0;
    FILE *file = open_entry(pid, "mountinfo");
    while (file && getline(&line, &capacity, file) > 0) {
        char *fields[5], *rest = line; // id, parent, device, root and mount point
        for (size_t i = 0; i < COUNT_OF(fields); i++)
            fields[i] = strsep(&rest, " ");
        if (!rest || strcmp(fields[4], "/") != 0)
            continue;
        found.mount = strtoull(fields[0], NULL, 10);
        found.root = hash_bytes(0, fields[2], (size_t)(fields[4] - fields[2]));
    }
    if (file)
        fclose(file);
    file = open_entry(pid, "uid_map");
    for (ssize_t size; file && (size = getline(&line, &capacity, file)) > 0;)
        found.users = hash_bytes(found.users, line, (size_t)size);
    if (file)
        fclose(file);
    free(line);
    return found;
}

uint64_t process_container(pid_t pid)
{
    static struct surroundings own;
    if (!own.pid_depth)
        own = surroundings_of(getpid());
    struct surroundings its = pid > 0 ? surroundings_of(pid) : (struct surroundings){0};
    if (!its.pid_depth || (!its.root && own.root))
        return (uint64_t)clock_ns();
    if (its.root == own.root && its.users == own.users && its.pid_depth == own.pid_depth)
        return 0;
    return hash_word(hash_word(its.root, its.mount), its.users + pid_depth_of(pid).innermost) | 1;
}
