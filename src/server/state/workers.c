#include "server/state/workers.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "os/socket.h"
#include "protocol/gateway_launch.h"
#include "protocol/install.h"
#include "protocol/roster.h"
#include "server/state/cgroups.h"
#include "server/state/doorbell.h"
#include "server/state/run_folder.h"
#include "server/state/spawn.h"

#define GRACE_NS (2 * NS_PER_S)
#define ADOPTED_CHECK_NS (100 * NS_PER_MS)

struct worker {
    pid_t pid; // 0 in an empty slot
    struct origin origin;
    struct tenant *tenant;               // null for a gateway that has none yet
    struct client *client;               // null for a server-side gateway
    char adopted_as[PROCESS_LINE_BYTES]; // empty for a child of this manager
    bool assigned;
    bool is_gateway;
    bool was_killed;
};

static struct worker *slots; // a worker has the same slot in the roster
static size_t slot_count;
static size_t alive;
static int roster = -1;
static bool closing;
static int64_t adopted_check_at = NEVER;

static const struct inheritance nothing = {-1, -1, -1, -1, -1, NULL};
static struct child_log gateways_log;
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
    spawn_prepare(*backend->upstream);
    roster = roster_create();
    if (roster < 0)
        log_error("cannot create shared memory: %s; see `culvert doctor`", strerror(errno));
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

static struct worker *start(const char *const *arguments, const struct inheritance *inheritance,
                            struct idle_worker *worker, char *problem, size_t capacity)
{
    struct worker *slot = empty_slot();
    worker->pid = slot ? spawn_worker(arguments, inheritance, &worker->channel) : -1;
    if (worker->pid < 0) {
        snprintf(problem, capacity, "the server cannot start %.300s: %s; %s", arguments[0],
                 strerror(errno), remedy_for(errno));
        return NULL;
    }
    *slot = (struct worker){.pid = worker->pid};
    alive++;
    return slot;
}

bool worker_start(enum service service, bool warm, struct tenant *tenant, const char *devices,
                  struct idle_worker *worker, char *problem, size_t capacity)
{
    const char *for_upstream[] = {gateway_program, "client-side", libraries.upstream, NULL};
    const char *for_cuda[] = {cuda_program, "--driver", libraries.driver, warm ? "--warm" : NULL,
                              NULL};
    const char *for_nvml[] = {nvml_program, "--driver",     libraries.driver,
                              "--nvml",     libraries.nvml, NULL};
    struct inheritance inheritance = {.roster = service == SERVICE_NVML ? roster : -1,
                                      .ledger = tenant->ledger_file,
                                      .doorbell = service == SERVICE_CUDA ? doorbell_file() : -1,
                                      .log = manager_is_private ? -1 : tenant->log.ends[1]};
    struct client *client = client_prepare(tenant, service, &inheritance.account);
    if (!client) {
        snprintf(problem, capacity, "the server cannot open an account for a worker: %s; %s",
                 strerror(errno), remedy_for(errno));
        return false;
    }
    snprintf(client->devices, sizeof client->devices, "%s", devices);
    inheritance.devices = client->devices;
    struct worker *slot = *libraries.upstream
                              ? start(for_upstream, &nothing, worker, problem, capacity)
                              : start(service == SERVICE_CUDA ? for_cuda : for_nvml, &inheritance,
                                      worker, problem, capacity);
    close(inheritance.account);
    if (!slot) {
        client_forget(client);
        return false;
    }
    cgroups_enter(tenant->name, worker->pid);
    slot->tenant = tenant;
    slot->client = client;
    client->worker = worker->pid;
    worker->tenant = tenant;
    worker->devices_hash = hash_bytes(0, devices, strlen(devices));
    return true;
}

bool gateway_start(struct idle_worker *gateway, char *problem, size_t capacity)
{
    const char *arguments[] = {gateway_program, "server-side", NULL};
    if (gateways_log.ends[1] <= 0 && !child_log_open(&gateways_log, NULL)) {
        snprintf(problem, capacity, "the server cannot open a pipe: %s; %s", strerror(errno),
                 remedy_for(errno));
        return false;
    }
    struct inheritance inheritance = nothing;
    inheritance.log = gateways_log.ends[1];
    struct worker *slot = start(arguments, &inheritance, gateway, problem, capacity);
    if (slot)
        slot->is_gateway = true;
    return slot;
}

void gateway_note_origin(pid_t pid, struct tenant *tenant, const struct origin *origin)
{
    struct worker *slot = slot_of(pid);
    if (slot) {
        slot->tenant = tenant;
        slot->origin = *origin;
        slot->assigned = true;
        cgroups_enter(tenant->name, pid);
    }
}

size_t gateways_without_worker(const struct tenant *tenant)
{
    size_t gateways = 0, served = 0;
    for (const struct worker *slot = slots; slot < slots + slot_count; slot++) {
        gateways += slot->tenant == tenant && slot->is_gateway;
        served += slot->tenant == tenant && !slot->is_gateway && slot->origin.gateway;
    }
    return sub_sat(gateways, served);
}

// A child's id stays its own until it is collected, but an adopted worker's may pass to another.
static bool is_alive(const struct worker *slot)
{
    char line[PROCESS_LINE_BYTES];
    return slot->pid && (!*slot->adopted_as ||
                         (process_line(slot->pid, line) && strcmp(line, slot->adopted_as) == 0));
}

bool worker_kill(pid_t pid)
{
    struct worker *slot = slot_of(pid);
    if (!slot || slot->was_killed || !is_alive(slot))
        return false;
    slot->was_killed = true;
    return kill(pid, SIGKILL) == 0;
}

void client_end(struct client *client, const char *format, ...)
{
    char reason[400];
    char name[CLIENT_NAME_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    name_client(&client->origin, name);
    if (worker_kill(client->worker))
        log_warn("ended worker %d of %s: %s", client->worker, name, reason);
}

// A client chooses its `machine`, so a weak hash would let it aim at another tenant's realm.
static uint64_t realm_of(const struct origin *origin)
{
    return *origin->address ? strong_hash(origin->tenant, origin->machine) : 0;
}

static void note_client(struct worker *slot)
{
    slot->origin = slot->client->origin;
    slot->assigned = true;
    roster_write(roster, (size_t)(slot - slots),
                 (struct roster_entry){
                     .worker = slot->pid,
                     .client = slot->origin.pid,
                     .realm = realm_of(&slot->origin),
                     .tenant = strong_hash(slot->client->tenant->name, slot->origin.container),
                     .token = strong_hash(slot->origin.token_id, 0),
                     .is_operator = slot->origin.is_operator});
}

void worker_adopt(struct client *client)
{
    struct worker *slot = empty_slot();
    if (!slot)
        return;
    *slot = (struct worker){.pid = client->worker, .client = client, .adopted_as = "ended"};
    process_line(slot->pid, slot->adopted_as);
    note_client(slot);
    alive++;
    adopted_check_at = clock_ns();
    log_info("took over worker %d from the last server", slot->pid);
}

bool worker_assign(struct idle_worker worker, int socket, const struct hello *hello,
                   const struct origin *origin)
{
    struct worker *slot = slot_of(worker.pid);
    if (!slot || !slot->client || slot->assigned)
        return false;
    if (adopted_check_at != NEVER) // one that has just ended must not count against the newcomer
        adopted_check_at = 0;
    client_begin(slot->client, origin, hello);
    note_client(slot);
    if (!socket_send(worker.channel, hello, sizeof *hello, socket))
        return false;
    char client[CLIENT_NAME_BYTES];
    name_client(&slot->origin, client);
    log_info("worker %d serves %s to %s", worker.pid,
             hello->service == SERVICE_CUDA ? "CUDA" : "NVML", client);
    return true;
}

static void log_end(const struct worker *worker, int status)
{
    const char *kind = worker->is_gateway ? "gateway" : "worker";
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

static void forget(struct worker *slot, int status)
{
    if (slot->tenant || slot->is_gateway) // its last words come first
        child_log_read(slot->tenant ? &slot->tenant->log : &gateways_log);
    log_end(slot, status);
    roster_write(roster, (size_t)(slot - slots), (struct roster_entry){0});
    if (slot->client)
        client_forget(slot->client);
    *slot = (struct worker){0};
    alive--;
}

void workers_reap(void)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        struct worker *slot = slot_of(pid);
        if (slot) // as process 1 of a container, the manager inherits orphans
            forget(slot, status);
    }
    bool any_adopted = false;
    for (size_t i = 0; adopted_check_at != NEVER && i < slot_count; i++) {
        if (*slots[i].adopted_as && !is_alive(&slots[i]))
            forget(&slots[i], 0);
        any_adopted |= *slots[i].adopted_as;
    }
    adopted_check_at = any_adopted ? clock_ns() + ADOPTED_CHECK_NS : NEVER;
}

void workers_step(void)
{
    if (clock_ns() >= adopted_check_at)
        workers_reap();
    loop_wake_by(adopted_check_at);
}

// A server-side gateway ends with its worker, and needs the time to tell its client.
static void end_all(int signal_number)
{
    for (size_t i = 0; i < slot_count; i++)
        if (is_alive(&slots[i]) && (!slots[i].is_gateway || signal_number == SIGKILL))
            kill(slots[i].pid, signal_number);
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    int64_t deadline = clock_ns() + GRACE_NS;
    for (int64_t left; alive && (left = deadline - clock_ns()) > 0; workers_reap())
        sigtimedwait(&child_ended, NULL,
                     &(struct timespec){.tv_nsec = (long)min_u64(left, ADOPTED_CHECK_NS)});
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

bool workers_are_upstream(void)
{
    return *libraries.upstream;
}
