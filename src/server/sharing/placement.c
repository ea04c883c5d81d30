#include "server/sharing/placement.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>

#include "protocol/answer.h"
#include "server/state/gpus.h"
#include "server/state/loop.h"

#define JOBS_KEPT 1024
#define RANK_NS (30 * NS_PER_S)
#define ARRIVAL_NS (10 * NS_PER_S)  // from a claim to its client
#define SETTLING_NS (60 * NS_PER_S) // for so long a job may not have taken its memory yet
#define MEMORY_OF_JOB_NS (3600 * NS_PER_S)
// Servers that are about as empty get one rank, so that jobs which start together spread over them.
#define RANK_STEP (256 * MIB)

// Times are by clock_ns.
struct job {
    const struct tenant *tenant; // null in an empty slot
    uint64_t number;
    int64_t touched;
    uint64_t rank;
    int64_t rank_ends;
    int64_t remembered_until;
    int64_t awaited_until;
    uint64_t promised;
    int64_t promise_ends;
};

static struct job jobs[JOBS_KEPT];

static struct job *job_find(const struct tenant *tenant, uint64_t number)
{
    for (struct job *job = jobs; job < jobs + JOBS_KEPT; job++)
        if (job->tenant == tenant && job->number == number)
            return job;
    return NULL;
}

static struct job *job_touch(const struct tenant *tenant, uint64_t number)
{
    struct job *job = job_find(tenant, number);
    if (!job) {
        job = jobs;
        for (struct job *other = jobs; other < jobs + JOBS_KEPT; other++)
            job = other->touched < job->touched ? other : job;
        *job = (struct job){.tenant = tenant, .number = number};
    }
    job->touched = clock_ns();
    return job;
}

static bool uses_cuda(const struct client *client)
{
    return client->service == SERVICE_CUDA && !client_has_ended(client);
}

static uint64_t held_by(const struct client *client)
{
    return uses_cuda(client) ? client->tenant->ledger->slots[client->ledger_slot].gpu : 0;
}

struct job_clients {
    bool any;
    bool any_of_cuda;
    uint64_t yet_to_take; // of what was promised
};

static struct job_clients clients_of(const struct tenant *tenant, uint64_t job, uint64_t promised)
{
    struct job_clients found = {.yet_to_take = promised};
    for (const struct client *client = clients_first(); client; client = client->next) {
        if (client->tenant == tenant && client->job == job) {
            found.any = true;
            found.any_of_cuda |= uses_cuda(client);
            found.yet_to_take = sub_sat(found.yet_to_take, held_by(client));
        }
    }
    return found;
}

enum presence placement_presence(const struct applicant *applicant)
{
    const struct job *job = job_find(applicant->tenant, applicant->job);
    struct job_clients clients = clients_of(applicant->tenant, applicant->job, 0);
    if (clients.any_of_cuda || (job && job->awaited_until > clock_ns()))
        return JOB_RUNS_HERE;
    return clients.any || (job && job->remembered_until > clock_ns()) ? JOB_WAS_HERE : JOB_IS_NEW;
}

// What a new job would find. An amount that has no limit, or that NVML does not show, is
// UNMEASURED.
struct prospect {
    uint64_t gpus[GPU_LIMIT];
    size_t gpu_count;
    uint64_t of_tenant;
    uint64_t of_token;
    unsigned clients;
};

static uint64_t *best_gpu(struct prospect *prospect)
{
    uint64_t *best = prospect->gpus;
    for (size_t i = 1; i < prospect->gpu_count; i++)
        best = prospect->gpus[i] > *best ? &prospect->gpus[i] : best;
    return best;
}

static void take_from(uint64_t *room, uint64_t bytes)
{
    if (*room != UNMEASURED)
        *room = sub_sat(*room, bytes);
}

static void count_gpus(struct prospect *prospect, const struct tenant *tenant)
{
    const struct survey *survey = gpus_survey();
    for (const struct gpu_facts *gpu = survey->gpus; gpu < survey->gpus + survey->count; gpu++)
        if (gpus_offers(gpu) && gpus_list_names(tenant->allowance.devices, gpu))
            prospect->gpus[prospect->gpu_count++] = gpu->total ? gpu->free : UNMEASURED;
    if (!survey->count)
        prospect->gpus[prospect->gpu_count++] = UNMEASURED;
}

static void count_clients(struct prospect *prospect, const struct applicant *applicant)
{
    for (const struct client *client = clients_first(); client; client = client->next) {
        if (client->tenant != applicant->tenant)
            continue;
        prospect->clients += uses_cuda(client);
        take_from(&prospect->of_tenant, held_by(client));
        if (client_shares_limit(client, &applicant->origin))
            take_from(&prospect->of_token, held_by(client));
    }
}

// Each promise is taken to go to the GPU with most room, as its client will.
static void count_promises(struct prospect *prospect, const struct tenant *tenant)
{
    int64_t now = clock_ns();
    for (const struct job *job = jobs; job < jobs + JOBS_KEPT; job++) {
        if (job->promise_ends <= now)
            continue;
        struct job_clients clients = clients_of(job->tenant, job->number, job->promised);
        if (!clients.any_of_cuda && job->awaited_until <= now)
            continue;
        take_from(best_gpu(prospect), clients.yet_to_take);
        if (job->tenant == tenant) {
            take_from(&prospect->of_tenant, clients.yet_to_take);
            prospect->clients += !clients.any_of_cuda;
        }
    }
}

static struct prospect prospect_for(const struct applicant *applicant)
{
    uint64_t quota = applicant->tenant->allowance.gpu_memory;
    uint64_t limit = applicant->origin.token_memory;
    struct prospect prospect = {.of_tenant = quota ? quota : UNMEASURED,
                                .of_token = limit ? limit : UNMEASURED};
    count_gpus(&prospect, applicant->tenant);
    count_clients(&prospect, applicant);
    count_promises(&prospect, applicant->tenant);
    return prospect;
}

static void name_lack(struct prospect *prospect, const struct applicant *applicant, char *lack,
                      size_t capacity)
{
    const struct tenant *tenant = applicant->tenant;
    unsigned allowed = tenant->allowance.clients;
    uint64_t wanted = max_u64(applicant->memory, 1);
    if (!prospect->gpu_count)
        snprintf(lack, capacity, "it has no GPU that %s may use", tenant->name);
    else if (allowed && prospect->clients >= allowed)
        snprintf(lack, capacity, "%s has the %u client%s that it is allowed", tenant->name, allowed,
                 allowed == 1 ? "" : "s");
    else if (prospect->of_token < wanted)
        snprintf(lack, capacity, "the token has %" PRIu64 " MiB left", prospect->of_token / MIB);
    else if (prospect->of_tenant < wanted)
        snprintf(lack, capacity, "the quota of %s has %" PRIu64 " MiB left", tenant->name,
                 prospect->of_tenant / MIB);
    else if (*best_gpu(prospect) < wanted)
        snprintf(lack, capacity, "its emptiest GPU has %" PRIu64 " MiB free",
                 *best_gpu(prospect) / MIB);
}

// A server that cannot measure its room comes after those that can, and before those that have
// none.
static uint64_t rank_of(struct prospect *prospect)
{
    uint64_t room = *best_gpu(prospect);
    return room == UNMEASURED ? 1 : 2 + room / RANK_STEP;
}

static uint64_t own_identity(void)
{
    static uint64_t identity;
    if (!identity && getrandom(&identity, sizeof identity, GRND_NONBLOCK) != sizeof identity)
        identity = (uint64_t)clock_ns();
    return identity;
}

struct offer_answer placement_answer(const struct applicant *applicant, enum verb verb)
{
    struct offer_answer answer = {
        .offer = {.server = own_identity(), .presence = placement_presence(applicant)}};
    struct prospect prospect = prospect_for(applicant);
    bool runs_here = answer.offer.presence == JOB_RUNS_HERE;
    if (manager_is_draining)
        snprintf(answer.lack, sizeof answer.lack, "it is shutting down");
    else if (!runs_here)
        name_lack(&prospect, applicant, answer.lack, sizeof answer.lack);

    struct job *job = job_touch(applicant->tenant, applicant->job);
    int64_t now = job->touched;
    if (job->rank_ends <= now) {
        job->rank = *answer.lack ? 0 : rank_of(&prospect);
        job->rank_ends = now + RANK_NS;
    }
    answer.offer.rank = job->rank;
    if (*answer.lack || verb == VERB_OFFER)
        return answer;
    job->remembered_until = now + MEMORY_OF_JOB_NS;
    if (verb == VERB_CLAIM && !runs_here) {
        job->awaited_until = now + ARRIVAL_NS;
        job->promised = applicant->memory;
        job->promise_ends = now + SETTLING_NS;
    }
    return answer;
}

void placement_note_end(const struct client *client)
{
    if (!client->job)
        return;
    struct job *job = job_touch(client->tenant, client->job);
    job->remembered_until = job->touched + MEMORY_OF_JOB_NS;
    if (client->service == SERVICE_CUDA)
        job->awaited_until = 0;
}
