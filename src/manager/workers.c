#include "manager/workers.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "manager/install.h"
#include "manager/roster.h"
#include "manager/spawn.h"
#include "wire/socket.h"

#define GRACE_NS (2 * NS_PER_S)

struct worker {
    pid_t pid; // 0 in an empty slot
    pid_t client;
    bool assigned;
};

static struct worker *slots; // a worker has the same slot in the roster
static size_t slot_count;
static size_t alive;
static int roster = -1;
static bool closing;

static struct backend libraries;
static char cuda_program[PATH_MAX];
static char nvml_program[PATH_MAX];

bool workers_open(const struct backend *backend)
{
    libraries = *backend;
    if (!install_path(CUDA_WORKER, cuda_program) || !install_path(NVML_WORKER, nvml_program))
        return false;
    spawn_prepare();
    // Above the numbers that a worker's files are moved to, so that no move overwrites it.
    int file = roster_create();
    roster = file < 0 ? -1 : fcntl(file, F_DUPFD_CLOEXEC, WORKER_ROSTER_FD + 1);
    if (roster < 0)
        log_error("cannot create shared memory: %s; see `culvert doctor`", strerror(errno));
    if (file >= 0)
        close(file);
    return roster >= 0;
}

static struct worker *slot_of(pid_t pid)
{
    for (size_t i = 0; i < slot_count; i++)
        if (slots[i].pid == pid)
            return &slots[i];
    return NULL;
}

static struct worker *empty_slot(void)
{
    if (alive < slot_count)
        return slot_of(0);
    struct worker *more = realloc(slots, (slot_count + 1) * sizeof *slots);
    if (!more)
        return NULL;
    slots = more;
    slots[slot_count] = (struct worker){0};
    return &slots[slot_count++];
}

static const char *remedy_for(int error)
{
    switch (error) {
    case EMFILE:
    case ENFILE:
        return "raise the server's `ulimit -n`";
    case EAGAIN:
        return "raise the server's limit on processes (`ulimit -u`, pids.max)";
    case ENOMEM:
        return "give the server more memory";
    default:
        return "build or install culvert again";
    }
}

bool worker_start(enum service service, bool warm, struct idle_worker *worker, char *problem,
                  size_t capacity)
{
    bool cuda = service == SERVICE_CUDA;
    const char *for_cuda[] = {cuda_program, "--driver", libraries.driver, warm ? "--warm" : NULL,
                              NULL};
    const char *for_nvml[] = {nvml_program, "--driver",     libraries.driver,
                              "--nvml",     libraries.nvml, NULL};
    const char *const *arguments = cuda ? for_cuda : for_nvml;
    struct worker *slot = empty_slot();
    worker->pid = slot ? spawn_worker(arguments, cuda ? -1 : roster, &worker->channel) : -1;
    if (worker->pid < 0) {
        snprintf(problem, capacity, "the server cannot start %.300s: %s; %s", arguments[0],
                 strerror(errno), remedy_for(errno));
        return false;
    }
    *slot = (struct worker){.pid = worker->pid};
    alive++;
    return true;
}

bool worker_assign(struct idle_worker worker, int socket, const struct hello *hello)
{
    struct worker *slot = slot_of(worker.pid);
    if (!slot)
        return false;
    pid_t client = peer_process(socket);
    if (hello->service == SERVICE_CUDA)
        roster_write(roster, (size_t)(slot - slots), (struct roster_entry){worker.pid, client});
    if (!socket_send(worker.channel, hello, sizeof *hello, socket))
        return false;
    slot->client = client;
    slot->assigned = true;
    log_info("worker %d serves %s to process %d", worker.pid,
             hello->service == SERVICE_CUDA ? "CUDA" : "NVML", client);
    return true;
}

static void log_end(const struct worker *worker, int status)
{
    char who[64];
    if (worker->assigned)
        snprintf(who, sizeof who, "worker %d of process %d", worker->pid, worker->client);
    else
        snprintf(who, sizeof who, "idle worker %d", worker->pid);
    if (status == 0 || closing)
        log_info("%s ended", who);
    else if (WIFSIGNALED(status))
        log_warn("%s was killed by signal %d (%s)", who, WTERMSIG(status),
                 strsignal(WTERMSIG(status)));
    else
        log_warn("%s exited with status %d", who, WEXITSTATUS(status));
}

void workers_reap(void)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        struct worker *slot = slot_of(pid);
        if (!slot) // as process 1 of a container, the manager inherits orphans
            continue;
        log_end(slot, status);
        roster_write(roster, (size_t)(slot - slots), (struct roster_entry){0});
        *slot = (struct worker){0};
        alive--;
    }
}

static void end_all(int signal_number)
{
    for (size_t i = 0; i < slot_count; i++)
        if (slots[i].pid)
            kill(slots[i].pid, signal_number);
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    int64_t deadline = clock_ns() + GRACE_NS;
    for (int64_t left; alive && (left = deadline - clock_ns()) > 0; workers_reap())
        sigtimedwait(&child_ended, NULL, &(struct timespec){left / NS_PER_S, left % NS_PER_S});
}

void workers_close(void)
{
    workers_reap();
    closing = true;
    end_all(SIGTERM);
    end_all(SIGKILL);
    if (alive)
        log_warn("%zu killed workers have not ended yet; the driver may be stuck", alive);
}

size_t workers_alive(void)
{
    return alive;
}
