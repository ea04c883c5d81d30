#include "base/pid_namespace.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct standing standing_of(pid_t pid)
{
    static const char label[] = "NSpid:";
    struct standing standing = {0};
    char text[512];
    struct stat facts;
    snprintf(text, sizeof text, "/proc/%d/ns/pid", pid);
    if (stat(text, &facts) == 0)
        standing.innermost = facts.st_ino;
    snprintf(text, sizeof text, "/proc/%d/status", pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return standing;
    while (!standing.depth && fgets(text, sizeof text, file)) {
        char *at = text + strlen(label);
        if (strncmp(text, label, strlen(label)) == 0)
            for (unsigned long id; (id = strtoul(at, &at, 10)); standing.depth++)
                standing.own_id = (unsigned)id;
    }
    fclose(file);
    if (!standing.depth) // a sandbox's /proc may lack the line
        standing = (struct standing){1, (unsigned)pid, standing.innermost};
    return standing;
}
