#include "base/descriptors.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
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
