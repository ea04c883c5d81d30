#include "server/accept/admission.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/log.h"
#include "server/control/commands.h"
#include "server/sharing/warm.h"
#include "server/state/gpus.h"
#include "server/state/loop.h"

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

static const char *devices_of_job(const struct tenant *tenant, uint64_t job)
{
    for (const struct client *at = clients_first(); job && at; at = at->next)
        if (at->tenant == tenant && at->job == job && at->service == SERVICE_CUDA &&
            !client_has_ended(at))
            return at->devices;
    return NULL;
}

static bool give_worker(int socket, const struct hello *hello, const struct origin *origin,
                        struct tenant *tenant, struct problem *problem)
{
    struct idle_worker worker;
    char chosen[DEVICE_LIST_BYTES] = "";
    // A program that names its GPUs, or has the server to itself, keeps the driver's order.
    bool may_be_moved = hello->service == SERVICE_CUDA && !manager_is_private &&
                        !workers_are_upstream() && !hello_variable(hello, "CUDA_VISIBLE_DEVICES") &&
                        !hello_variable(hello, "CUDA_DEVICE_ORDER");
    const char *devices =
        may_be_moved ? devices_of_job(tenant, hello_number(hello, SETTING_JOB)) : NULL;
    if (hello->service == SERVICE_CUDA) {
        if (!has_place(tenant, origin, problem))
            return false;
        if (warm_assign(socket, hello, origin, tenant, devices))
            return true;
    }
    if (!devices)
        (may_be_moved ? gpus_choose : gpus_permit)(tenant->allowance.devices, chosen);
    if (!worker_start(hello->service, false, tenant, devices ? devices : chosen, &worker,
                      problem->text, sizeof problem->text))
        return false;
    bool assigned = worker_assign(worker, socket, hello, origin);
    close(worker.channel);
    return assigned || problem_set(problem, "its worker ended as it started; see the server's log");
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
static void label_for_upstream(struct hello *hello, const struct tenant *tenant, bool is_operator)
{
    hello->party = strong_hash(tenant->name, hello->party);
    if (hello->service == SERVICE_CONTROL && !is_operator)
        hello->inquiry.flags |= INQUIRY_OWN_PARTY;
}

void admit(int socket, struct hello *hello, struct origin *origin)
{
    origin->party = hello->party;
    if (*origin->address)
        snprintf(origin->command, sizeof origin->command, "%.15s", hello->command);
    else
        process_name(origin->pid, origin->command);
    struct problem problem;
    bool is_operator;
    struct tenant *tenant = tenant_of(origin, &is_operator);
    if (!tenant)
        problem_set(&problem, "it cannot keep accounts: %s; see `culvert doctor` there",
                    strerror(errno));
    if (tenant && is_for_manager(hello)) {
        commands_admit(socket, hello, origin, tenant, is_operator);
        return;
    }
    if (tenant && workers_are_upstream())
        label_for_upstream(hello, tenant, is_operator);
    if (tenant && give_worker(socket, hello, origin, tenant, &problem)) {
        tenant->admitted += hello->service == SERVICE_CUDA;
        return;
    }
    if (tenant)
        tenant->refused += hello->service == SERVICE_CUDA;
    log_warn("refused a client: %s", problem.text);
    greeting_refuse(socket, "%s", problem.text);
}
