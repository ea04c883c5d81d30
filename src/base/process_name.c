#include "base/process_name.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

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
