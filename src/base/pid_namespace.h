// Where a process stands among pid namespaces.
#pragma once
#include <sys/types.h>

struct standing {
    unsigned depth;  // how many pid namespaces hold the process, as /proc sees it; 0 if unknown
    unsigned own_id; // in the innermost
    ino_t innermost; // 0 if this user may not look
};

struct standing standing_of(pid_t pid);
