#include "server/accept/admission.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "protocol/host_usage.h"
#include "sandbox/support.h"
#include "server/control/commands.h"
#include "server/sharing/warm.h"
#include "server/state/gpus.h"
#include "server/state/loop.h"

static bool relies_on_users;

void admission_open(bool must_separate_tenants)
{
    relies_on_users = must_separate_tenants && !landlock_version();
}

static bool is_user(const struct origin *origin, uid_t user)
{
    char name[TENANT_BYTES];
    snprintf(name, sizeof name, LOCAL_TENANT_FORMAT, user);
    return !*origin->token_id && strcmp(origin->tenant, name) == 0;
}

struct tenant *admission_tenant(struct origin *origin, struct problem *problem)
{
    bool is_trusted = is_user(origin, geteuid()) || (is_user(origin, 0) && !origin->container);
    struct tenant *tenant = tenant_of(origin);
    if (!tenant)
        problem_set(problem, "it cannot keep accounts: %s; see `culvert doctor` there",
                    strerror(errno));
    else if (relies_on_users && !tenant->user && !is_trusted)
        problem_set(problem,
                    "it cannot keep tenants apart, since it is not root and its kernel has no "
                    "Landlock, so it serves only its own user; start it as root, or with "
                    "--no-confine if its clients are trusted");
    else
        return tenant;
    return NULL;
}

static bool host_has_room(const struct tenant *tenant, struct problem *problem)
{
    const struct allowance *allowed = &tenant->allowance;
    struct host_usage used = host_usage_of(tenant->ledger);
    if (allowed->threads && used.threads + WORKER_THREADS > allowed->threads)
        return problem_set(problem,
                           "%s already has %" PRIu64
                           " of the %u threads that it is allowed there; end a "
                           "program, or ask the operator to raise `threads`",
                           tenant->name, used.threads, allowed->threads);
    if (allowed->host_memory && used.memory + WORKER_BYTES > allowed->host_memory)
        return problem_set(problem,
                           "%s already has the %" PRIu64
                           " MiB of the server's memory that it is allowed; end a "
                           "program, or ask the operator to raise `host_memory`",
                           tenant->name, allowed->host_memory / MIB);
    return true;
}

// A client that has just ended, or that is connecting again, must not stand in the way. Its worker
// is killed, so nothing is gained by pretending.
static size_t places_taken(const struct tenant *tenant, const struct origin *newcomer)
{
    size_t count = 0;
    for (struct client *at = clients_first(); at; at = at->next) {
        if (at->tenant != tenant || at->service != SERVICE_CUDA)
            continue;
        bool is_same = at->origin.pid && at->origin.pid == newcomer->pid &&
                       at->origin.machine == newcomer->machine;
        if (is_same || client_has_ended(at))
            worker_kill(at->worker);
        else
            count++;
    }
    return count;
}

static bool has_place(const struct tenant *tenant, const struct origin *origin,
                      struct problem *problem)
{
    unsigned limit = tenant->allowance.clients;
    if (manager_is_draining)
        return problem_set(problem, "it is shutting down; try again later, or use another server");
    if (limit && clients_count(tenant) >= limit && places_taken(tenant, origin) >= limit)
        return problem_set(problem,
                           "%s already has the %u client%s that it is allowed; end one, or ask the "
                           "operator to raise `clients`",
                           tenant->name, limit, limit == 1 ? "" : "s");
    return true;
}

// A job's CUDA and NVML workers get one order. A program that names its GPUs, or has the server to
// itself, keeps the driver's.
static bool may_be_moved(const struct hello *hello)
{
    return !manager_is_private && !workers_are_upstream() &&
           !hello_variable(hello, "CUDA_VISIBLE_DEVICES") &&
           !hello_variable(hello, "CUDA_DEVICE_ORDER");
}

static bool start_worker(int socket, const struct hello *hello, const struct origin *origin,
                         struct tenant *tenant, const char *devices, struct problem *problem)
{
    struct idle_worker worker;
    if (*tenant->allowance.devices && strcmp(devices, NO_DEVICES) == 0)
        return problem_set(
            problem,
            "none of the devices of tenant %s (%.200s) exists there or is on offer; ask the "
            "operator to check `devices` against `nvidia-smi -L`",
            tenant->name, tenant->allowance.devices);
    if (!worker_start(hello->service, false, tenant, devices, &worker, problem->text,
                      sizeof problem->text))
        return false;
    bool assigned = worker_assign(worker, socket, hello, origin);
    close(worker.channel);
    return assigned || problem_set(problem, "its worker ended as it started; see the server's log");
}

static bool give_worker(int socket, const struct hello *hello, const struct origin *origin,
                        struct tenant *tenant, struct problem *problem)
{
    bool is_cuda = hello->service == SERVICE_CUDA;
    if ((is_cuda && !has_place(tenant, origin, problem)) || !host_has_room(tenant, problem))
        return false;
    uint64_t job = may_be_moved(hello) ? hello_number(hello, SETTING_JOB) : 0;
    const char *devices = gpus_of_job(tenant, job);
    if (is_cuda && warm_assign(socket, hello, origin, tenant, devices))
        return true;
    char chosen[DEVICE_LIST_BYTES];
    const char *named = hello_variable(hello, "CUDA_VISIBLE_DEVICES");
    if (!devices && may_be_moved(hello))
        gpus_choose(tenant->allowance.devices, is_cuda, chosen);
    else if (!devices)
        gpus_permit(tenant->allowance.devices, named && strchr(named, '-'), chosen);
    if (!devices && !is_cuda)
        gpus_note_job(tenant, job, chosen);
    return start_worker(socket, hello, origin, tenant, devices ? devices : chosen, problem);
}

// An upstream server has the clients, but does not know that this one takes no more.
static bool is_for_manager(const struct hello *hello)
{
    bool asks_for_room =
        hello->inquiry.verb == VERB_ROOM || verb_is_for_placement(hello->inquiry.verb);
    return hello->service == SERVICE_CONTROL &&
           (!workers_are_upstream() || (manager_is_draining && asks_for_room));
}

// To an upstream server all of this one's tenants are one, so the hello is labelled with its own.
// A client can choose the party that it comes with, so a weak hash would let it aim at another's.
static void label_for_upstream(struct hello *hello, const struct tenant *tenant,
                               const struct origin *origin)
{
    hello->party = strong_hash(tenant->name, origin->party);
    if (hello->service == SERVICE_CONTROL && !origin->is_operator)
        hello->inquiry.flags |= INQUIRY_OWN_PARTY;
}

// A container is a party of its own.
static void note_party(struct hello *hello, struct origin *origin)
{
    char name[TENANT_BYTES];
    snprintf(name, sizeof name, "container:%" PRIu64, origin->container);
    origin->party = origin->container ? strong_hash(name, hello->party) : hello->party;
    if (origin->container && hello->service == SERVICE_CONTROL)
        hello->inquiry.flags |= INQUIRY_OWN_PARTY;
}

void admit(int socket, struct hello *hello, struct origin *origin)
{
    if (*origin->address)
        snprintf(origin->command, sizeof origin->command, "%.15s", hello->command);
    else
        process_name(origin->pid, origin->command);
    struct problem problem;
    struct tenant *tenant = admission_tenant(origin, &problem);
    note_party(hello, origin);
    if (tenant && is_for_manager(hello)) {
        commands_admit(socket, hello, origin, tenant);
        return;
    }
    if (tenant && workers_are_upstream())
        label_for_upstream(hello, tenant, origin);
    if (tenant && give_worker(socket, hello, origin, tenant, &problem)) {
        tenant->admitted += hello->service == SERVICE_CUDA;
        return;
    }
    if (tenant)
        tenant->refused += hello->service == SERVICE_CUDA;
    log_warn("refused a client: %s", problem.text);
    greeting_refuse(socket, "%s", problem.text);
}
