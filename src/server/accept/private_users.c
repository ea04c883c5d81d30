#include "server/accept/private_users.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "os/process.h"

#define RECHECK_NS (250 * NS_PER_MS)
// A search can miss a process that is in the middle of fork or exec, so one is not enough.
#define EMPTY_SEARCHES_NEEDED 2
#define SEARCH_GAP_NS (10 * NS_PER_MS)

static char assignment[160]; // as it stands in a user's environment
static pid_t first_user;
static pid_t followed; // one user at a time is enough; 0 if none is known
static struct event *followed_end;
static int64_t check_at = NEVER;
static int empty_searches;

static void note_end(int descriptor, short events, void *unused)
{
    (void)descriptor, (void)events, (void)unused;
    followed = 0;
    check_at = 0;
}

static void follow(pid_t pid)
{
    if (followed_end) {
        event_del(followed_end);
        close(event_get_fd(followed_end));
        event_free(followed_end);
    }
    followed = pid;
    int end = pid ? (int)syscall(SYS_pidfd_open, pid, 0) : -1; // since Linux 5.3
    followed_end = end < 0 ? NULL : loop_watch(end, note_end, NULL);
    check_at = pid && end < 0 ? clock_ns() + RECHECK_NS : NEVER;
}

void private_users_open(pid_t program, const char *socket_path)
{
    snprintf(assignment, sizeof assignment, "%s=unix:%s", settings[SETTING_SERVER].name,
             socket_path);
    first_user = program;
    follow(program);
}

// Unlike kill(), this counts a zombie as ended: its parent may be waiting for our standard error
// to close before it collects the zombie.
static bool is_running(pid_t pid)
{
    char path[64];
    char byte;
    snprintf(path, sizeof path, "/proc/%d/exe", pid);
    return readlink(path, &byte, 1) >= 0 || errno == EACCES;
}

static bool has_address(pid_t pid)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/environ", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    char *entry = NULL;
    size_t capacity = 0;
    bool found = false;
    while (!found && getdelim(&entry, &capacity, '\0', file) > 0)
        found = strcmp(entry, assignment) == 0;
    free(entry);
    fclose(file);
    return found;
}

static pid_t search(void)
{
    DIR *processes = opendir("/proc");
    if (!processes)
        return 0;
    pid_t found = 0;
    for (const struct dirent *entry; !found && (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (pid > 0 && has_address(pid))
            found = pid;
    }
    closedir(processes);
    return found;
}

static void check(void)
{
    if (followed && is_running(followed)) {
        check_at = clock_ns() + RECHECK_NS;
        return;
    }
    follow(search());
    if (followed) {
        log_info("process %d has ended; the server stays for process %d", first_user, followed);
        descriptor_silence(STDERR_FILENO); // or its reader would wait for the daemon too
        empty_searches = 0;
    } else if (++empty_searches < EMPTY_SEARCHES_NEEDED) {
        check_at = clock_ns() + SEARCH_GAP_NS;
    }
}

void private_users_step(void)
{
    if (clock_ns() >= check_at)
        check();
    loop_wake_by(check_at);
}

bool private_users_remain(void)
{
    return empty_searches < EMPTY_SEARCHES_NEEDED;
}
