#include "mem/threads.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "mem/errors.h"

#define PROGRESS_NS (500 * NS_PER_US) // far more than the kernel needs to resume a thread
#define POLL_NS (200 * NS_PER_US)
#define TIMEOUT_S 10

struct thread {
    pid_t id;
    int64_t cpu_ns;
};

// The kernel's numbering of thread clocks, which pthread_getcpuclockid needs a pthread_t for.
static int64_t cpu_ns_of(pid_t thread)
{
    struct timespec used;
    if (clock_gettime((clockid_t)(~(unsigned)thread << 3 | 6), &used) != 0)
        return 0;
    return used.tv_sec * NS_PER_S + used.tv_nsec;
}

// A sleep that signals can interrupt is in a system call. A page fault's is not of that kind.
static bool is_asleep_or_gone(pid_t thread)
{
    char path[64], text[128] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return errno == ENOENT || errno == ESRCH;
    bool gone = read(file, text, sizeof text - 1) < 0 && errno == ESRCH;
    close(file);
    const char *name_end = strrchr(text, ')');
    return gone || (name_end && name_end[1] && name_end[2] && strchr("SZX", name_end[2]));
}

static bool list_others(struct thread **threads, size_t *count)
{
    DIR *folder = opendir("/proc/self/task");
    if (!folder)
        return FAIL(false, "cannot list the threads (%m); mount /proc");
    pid_t self = (pid_t)syscall(SYS_gettid);
    bool listed = true;
    for (const struct dirent *entry; listed && (entry = readdir(folder));) {
        pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);
        if (id <= 0 || id == self)
            continue;
        struct thread *grown = realloc(*threads, (*count + 1) * sizeof *grown);
        listed = grown || FAIL(false, OUT_OF_MEMORY);
        if (grown)
            (*threads = grown)[(*count)++] = (struct thread){id, cpu_ns_of(id)};
    }
    closedir(folder);
    return listed;
}

static bool await_thread(const struct thread *thread, int64_t deadline)
{
    while (!is_asleep_or_gone(thread->id) && cpu_ns_of(thread->id) < thread->cpu_ns + PROGRESS_NS) {
        if (clock_ns() > deadline)
            return FAIL(false,
                        "thread %d neither ran nor slept for %d s; call culvert_mem_init before "
                        "starting threads",
                        thread->id, TIMEOUT_S);
        nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
    }
    return true;
}

bool threads_await_progress(void)
{
    struct thread *threads = NULL;
    size_t count = 0;
    int64_t deadline = clock_ns() + TIMEOUT_S * NS_PER_S;
    bool done = list_others(&threads, &count);
    for (size_t i = 0; done && i < count; i++)
        done = await_thread(&threads[i], deadline);
    free(threads);
    return done;
}
