// Lists of devices, and which GPU a new worker gets first.
#include <ctype.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "base/log.h"
#include "server/state/gpus.h"

#define FIRST_TIMEOUT_NS NS_PER_S // NVML's start can wake every GPU
#define TIMEOUT_NS (50 * NS_PER_MS)
#define FRESH_NS (250 * NS_PER_MS)
// For so long a new client may not have taken its memory yet.
#define SETTLING_NS (10 * NS_PER_S)
#define ARRIVALS_KEPT 256
#define JOBS_KEPT 256
#define JOB_KEPT_NS (600 * NS_PER_S)

struct candidate {
    char text[GPU_TEXT_BYTES];
    const struct gpu_facts *gpu; // null for one that NVML does not know
};

struct candidates {
    struct candidate list[GPU_LIMIT];
    size_t count;
};

static struct {
    unsigned index;
    int64_t settled;
} arrivals[ARRIVALS_KEPT];
static size_t arrival_count;

static struct noted_job {
    const struct tenant *tenant;
    uint64_t job;
    int64_t until;
    char devices[DEVICE_LIST_BYTES];
} noted_jobs[JOBS_KEPT];
static size_t noted_count;

static const char *servers_list(void)
{
    return getenv("CUDA_VISIBLE_DEVICES");
}

static bool next_entry(const char **list, char entry[GPU_TEXT_BYTES])
{
    *list += strspn(*list, ", \t");
    size_t length = strcspn(*list, ", \t");
    snprintf(entry, GPU_TEXT_BYTES, "%.*s", (int)length, *list);
    *list += length;
    return length;
}

static bool is_prefix(const char *start, const char *text)
{
    return strncasecmp(start, text, strlen(start)) == 0;
}

// As for the driver, the start of a UUID will do if no other GPU has it.
static const struct gpu_facts *gpu_named(const char *entry)
{
    const struct survey *survey = gpus_survey();
    const struct gpu_facts *found = NULL;
    char *end;
    unsigned long index = strtoul(entry, &end, 10);
    for (const struct gpu_facts *gpu = survey->gpus; gpu < survey->gpus + survey->count; gpu++) {
        if (*end ? !is_prefix(entry, gpu->uuid) : index != gpu->index)
            continue;
        if (found)
            return NULL;
        found = gpu;
    }
    return found;
}

bool gpus_offers(const struct gpu_facts *gpu)
{
    const char *list = servers_list();
    const struct gpu_facts *named = NULL;
    for (char entry[GPU_TEXT_BYTES]; list && named != gpu;)
        if (!next_entry(&list, entry) || !(named = gpu_named(entry))) // a bad entry ends the list
            return false;
    return true;
}

bool gpus_list_names(const char *list, const struct gpu_facts *gpu)
{
    if (!*list)
        return gpus_offers(gpu);
    for (char entry[GPU_TEXT_BYTES]; next_entry(&list, entry);)
        if (gpu_named(entry) == gpu)
            return true;
    return false;
}

static bool server_spells_out(const char *wanted)
{
    const char *list = servers_list();
    for (char entry[GPU_TEXT_BYTES]; list && next_entry(&list, entry);)
        if (isdigit((unsigned char)*wanted) ? !strcmp(wanted, entry) : is_prefix(entry, wanted))
            return true;
    return !list;
}

// CUDA numbers unlike GPUs by speed, and NVML by bus.
static bool servers_numbers_are_unclear(void)
{
    const struct survey *survey = gpus_survey();
    const char *order = getenv("CUDA_DEVICE_ORDER");
    if (!servers_list() || !isdigit((unsigned char)*servers_list()) ||
        (order && strcmp(order, "PCI_BUS_ID") == 0))
        return false;
    for (unsigned i = 1; i < survey->count; i++) {
        if (strcmp(survey->gpus[i].name, survey->gpus[0].name) != 0) {
            log_once(LOG_WARN, "the GPUs differ, so CUDA and NVML may number them differently; put "
                               "UUIDs in the server's CUDA_VISIBLE_DEVICES");
            return true;
        }
    }
    return false;
}

static void add(struct candidates *found, const char *text, const struct gpu_facts *gpu)
{
    for (size_t i = 0; i < found->count; i++)
        if (strcmp(found->list[i].text, text) == 0)
            return;
    if (found->count == GPU_LIMIT)
        return;
    snprintf(found->list[found->count].text, GPU_TEXT_BYTES, "%s", text);
    found->list[found->count++].gpu = gpu;
}

static void gather(const char *allowed, struct candidates *found)
{
    const struct survey *survey = gpus_survey();
    const char *list = *allowed ? allowed : servers_list();
    found->count = 0;
    for (unsigned i = 0; !list && i < survey->count; i++)
        add(found, survey->gpus[i].uuid, &survey->gpus[i]);
    for (char entry[GPU_TEXT_BYTES]; list && next_entry(&list, entry);) {
        const struct gpu_facts *gpu = gpu_named(entry);
        if (gpu && gpus_offers(gpu))
            add(found, gpu->uuid, gpu);
        else if (!gpu && (!survey->count || is_prefix("MIG-", entry)) && server_spells_out(entry))
            add(found, entry, NULL);
        else if (*allowed)
            log_warn("a tenant's `devices` names %s, which does not exist or is not on offer; "
                     "check it against `nvidia-smi -L`",
                     entry);
    }
}

static void write_list(const struct candidates *found, char list[DEVICE_LIST_BYTES])
{
    size_t length = 0;
    snprintf(list, DEVICE_LIST_BYTES, NO_DEVICES);
    for (size_t i = 0; i < found->count && length + GPU_TEXT_BYTES < DEVICE_LIST_BYTES; i++)
        length += (size_t)snprintf(list + length, DEVICE_LIST_BYTES - length, "%s%s", i ? "," : "",
                                   found->list[i].text);
}

// Without NVML, which a server with one GPU need not load.
static bool may_have_several(void)
{
    if (gpus_survey()->taken)
        return gpus_survey()->count > 1;
    glob_t nodes;
    bool several = glob("/dev/nvidia[0-9]*", GLOB_NOSORT, NULL, &nodes) == 0 && nodes.gl_pathc > 1;
    globfree(&nodes);
    return several || getenv("CULVERT_SIM_DEVICES");
}

static void look(int64_t since)
{
    gpus_await(since, gpus_survey()->taken ? TIMEOUT_NS : FIRST_TIMEOUT_NS);
}

void gpus_permit(const char *allowed, bool needs_uuids, char permitted[DEVICE_LIST_BYTES])
{
    struct candidates found;
    *permitted = '\0';
    if (!*allowed && !(needs_uuids && servers_list()))
        return;
    look(0);
    if (servers_numbers_are_unclear() && !*allowed)
        return;
    gather(allowed, &found);
    write_list(&found, permitted);
}

static uint64_t room_on(const struct gpu_facts *gpu, int64_t now)
{
    unsigned rivals = 0;
    for (size_t i = 0; gpu && i < ARRIVALS_KEPT; i++)
        rivals += arrivals[i].settled > now && arrivals[i].index == gpu->index;
    return gpu ? gpu->free / (rivals + 1) : 0;
}

void gpus_choose(const char *allowed, bool takes_memory, char chosen[DEVICE_LIST_BYTES])
{
    struct candidates found = {.count = 0};
    int64_t now = clock_ns();
    if (may_have_several() && (!*allowed || strchr(allowed, ','))) {
        look(now - FRESH_NS);
        if (!servers_numbers_are_unclear() || *allowed)
            gather(allowed, &found);
    }
    size_t best = 0;
    for (size_t i = 1; i < found.count; i++)
        if (room_on(found.list[i].gpu, now) > room_on(found.list[best].gpu, now))
            best = i;
    if (found.count < 2 || !found.list[best].gpu) {
        gpus_permit(allowed, false, chosen);
        return;
    }
    struct candidate first = found.list[best];
    memmove(found.list + 1, found.list, best * sizeof first);
    found.list[0] = first;
    arrivals[arrival_count % ARRIVALS_KEPT].index = first.gpu->index;
    arrivals[arrival_count++ % ARRIVALS_KEPT].settled = takes_memory ? now + SETTLING_NS : 0;
    write_list(&found, chosen);
}

const char *gpus_of_job(const struct tenant *tenant, uint64_t job)
{
    for (const struct client *at = clients_first(); job && at; at = at->next)
        if (at->tenant == tenant && at->job == job && !client_has_ended(at))
            return at->devices;
    for (const struct noted_job *at = noted_jobs; job && at < noted_jobs + JOBS_KEPT; at++)
        if (at->tenant == tenant && at->job == job && clock_ns() < at->until)
            return at->devices;
    return NULL;
}

void gpus_note_job(const struct tenant *tenant, uint64_t job, const char *devices)
{
    if (!job || !strchr(devices, ','))
        return;
    struct noted_job *noted = &noted_jobs[noted_count++ % JOBS_KEPT];
    *noted = (struct noted_job){tenant, job, clock_ns() + JOB_KEPT_NS, ""};
    snprintf(noted->devices, sizeof noted->devices, "%s", devices);
}

void gpus_forget_jobs(void)
{
    for (struct client *at = clients_first(); at; at = at->next)
        at->job = 0;
    memset(noted_jobs, 0, sizeof noted_jobs);
}
