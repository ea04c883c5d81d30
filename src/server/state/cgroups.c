#include "server/state/cgroups.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NAME_BYTES 128

static int root = -1;
static uint64_t swap_bytes;

static bool write_text(const char *name, const char *text)
{
    int file = openat(root, name, O_WRONLY | O_TRUNC | O_CLOEXEC);
    bool written = file >= 0 && write(file, text, strlen(text)) > 0;
    int cause = errno;
    if (file >= 0)
        close(file);
    errno = cause;
    return written;
}

bool cgroups_open(const char *folder, uint64_t swap, struct problem *problem)
{
    swap_bytes = swap;
    root = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (root < 0 || !write_text("cgroup.subtree_control", "+memory +pids"))
        return problem_set(
            problem,
            "cannot use the cgroup %.200s: %s; name one of version 2 that this user may "
            "write, with the controllers memory and pids and no process of its own",
            folder, strerror(errno));
    if (!write_text("cgroup.subtree_control", "+cpu"))
        log_info("the cgroup has no controller for the cores, so they are not divided by tenant");
    return true;
}

// The prefix keeps a tenant's name from being that of a control file.
static void set(const char *tenant, const char *control, uint64_t number)
{
    char name[NAME_BYTES];
    char text[32] = "max";
    if (root < 0)
        return;
    snprintf(name, sizeof name, "tenant-%s", tenant);
    mkdirat(root, name, ACCESSPERMS & ~(S_IWGRP | S_IWOTH));
    snprintf(name, sizeof name, "tenant-%s/%s", tenant, control);
    if (number)
        snprintf(text, sizeof text, "%" PRIu64, number);
    if (!write_text(name, text) && errno != ESRCH)
        log_warn("cannot write the cgroup's %s: %s, so only the accounts hold that tenant; check "
                 "--cgroup",
                 name, strerror(errno));
}

void cgroups_limit(const char *tenant, uint64_t memory, uint64_t threads)
{
    set(tenant, "memory.max", memory ? memory + swap_bytes : 0);
    set(tenant, "pids.max", threads);
}

void cgroups_enter(const char *tenant, pid_t process)
{
    set(tenant, "cgroup.procs", (uint64_t)process);
}
