#include "manager/workers.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/sha.h>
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
#include "wire/launch.h"
#include "wire/socket.h"

#define GRACE_NS (2 * NS_PER_S)
#define CLIENT_NAME_BYTES 200

struct worker {
    pid_t pid; // 0 in an empty slot
    struct origin origin;
    bool assigned;
    bool is_far_gateway;
    bool was_killed;
};

static struct worker *slots; // a worker has the same slot in the roster
static size_t slot_count;
static size_t alive;
static int roster = -1;
static bool closing;

static struct backend libraries;
static char cuda_program[PATH_MAX];
static char nvml_program[PATH_MAX];
static char gateway_program[PATH_MAX];

bool workers_open(const struct backend *backend)
{
    libraries = *backend;
    if (!install_path(CUDA_WORKER, cuda_program) || !install_path(NVML_WORKER, nvml_program) ||
        !install_path(GATEWAY_PROGRAM, gateway_program))
        return false;
    spawn_prepare(*backend->upstream.text);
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

static struct worker *start(const char *const *arguments, int shared_roster,
                            struct idle_worker *worker, char *problem, size_t capacity)
{
    struct worker *slot = empty_slot();
    worker->pid = slot ? spawn_worker(arguments, shared_roster, &worker->channel) : -1;
    if (worker->pid < 0) {
        snprintf(problem, capacity, "the server cannot start %.300s: %s; %s", arguments[0],
                 strerror(errno), remedy_for(errno));
        return NULL;
    }
    *slot = (struct worker){.pid = worker->pid};
    alive++;
    return slot;
}

bool worker_start(enum service service, bool warm, struct idle_worker *worker, char *problem,
                  size_t capacity)
{
    const char *for_upstream[] = {gateway_program, "near", libraries.upstream.text, NULL};
    const char *for_cuda[] = {cuda_program, "--driver", libraries.driver, warm ? "--warm" : NULL,
                              NULL};
    const char *for_nvml[] = {nvml_program, "--driver",     libraries.driver,
                              "--nvml",     libraries.nvml, NULL};
    if (*libraries.upstream.text)
        return start(for_upstream, -1, worker, problem, capacity);
    if (service == SERVICE_CUDA)
        return start(for_cuda, -1, worker, problem, capacity);
    return start(for_nvml, roster, worker, problem, capacity);
}

bool gateway_start(struct idle_worker *gateway, char *problem, size_t capacity)
{
    const char *arguments[] = {gateway_program, "far", NULL};
    struct worker *slot = start(arguments, -1, gateway, problem, capacity);
    if (slot)
        slot->is_far_gateway = true;
    return slot;
}

void worker_note_origin(pid_t pid, const struct origin *origin)
{
    struct worker *slot = slot_of(pid);
    if (slot) {
        slot->origin = *origin;
        slot->assigned = true;
    }
}

void worker_kill(pid_t pid)
{
    struct worker *slot = slot_of(pid);
    if (slot) {
        slot->was_killed = true;
        kill(pid, SIGKILL);
    }
}

static void name_client(const struct origin *origin, char name[CLIENT_NAME_BYTES])
{
    if (*origin->address)
        snprintf(name, CLIENT_NAME_BYTES, "process %d of %s at %s%s%s", origin->pid, origin->tenant,
                 origin->address, *origin->token_id ? " with token " : "", origin->token_id);
    else
        snprintf(name, CLIENT_NAME_BYTES, "process %d", origin->pid);
}

// A client chooses its `machine`, so a weak hash would let it aim at another tenant's realm.
static uint64_t realm_of(const struct origin *origin)
{
    if (!*origin->address)
        return 0;
    char name[TENANT_BYTES + 32];
    uint64_t digest[DIGEST_BYTES / sizeof(uint64_t)] = {0};
    snprintf(name, sizeof name, "%s %" PRIu64, origin->tenant, origin->machine);
    SHA256((const uint8_t *)name, strlen(name), (uint8_t *)digest);
    return digest[0] | 1;
}

bool worker_assign(struct idle_worker worker, int socket, const struct hello *hello,
                   const struct origin *origin)
{
    struct worker *slot = slot_of(worker.pid);
    if (!slot)
        return false;
    roster_write(roster, (size_t)(slot - slots),
                 (struct roster_entry){worker.pid, origin->pid, realm_of(origin)});
    if (!socket_send(worker.channel, hello, sizeof *hello, socket))
        return false;
    worker_note_origin(worker.pid, origin);
    char client[CLIENT_NAME_BYTES];
    name_client(origin, client);
    log_info("worker %d serves %s to %s", worker.pid,
             hello->service == SERVICE_CUDA ? "CUDA" : "NVML", client);
    return true;
}

static void log_end(const struct worker *worker, int status)
{
    const char *kind = worker->is_far_gateway ? "gateway" : "worker";
    char client[CLIENT_NAME_BYTES];
    char who[CLIENT_NAME_BYTES + 32];
    name_client(&worker->origin, client);
    if (worker->assigned)
        snprintf(who, sizeof who, "%s %d of %s", kind, worker->pid, client);
    else
        snprintf(who, sizeof who, "idle %s %d", kind, worker->pid);
    if (status == 0 || closing || worker->was_killed)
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

// A far gateway ends with its worker, and needs the time to tell its client.
static void end_all(int signal_number)
{
    for (size_t i = 0; i < slot_count; i++)
        if (slots[i].pid && (!slots[i].is_far_gateway || signal_number == SIGKILL))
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
