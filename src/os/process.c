#include "os/process.h"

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
