#include "server/control/view.h"

#include <stdio.h>
#include <stdlib.h>

#include "protocol/host_usage.h"
#include "server/sharing/host_usage.h"
#include "server/sharing/suspension.h"
#include "server/sharing/swap_space.h"
#include "server/state/gpus.h"
#include "server/state/loop.h"

#define SURVEY_TIMEOUT_NS (2 * NS_PER_S)
#define LARGEST_CLAIM ((uint64_t)1 << 48) // so that no sum of workers' figures overflows

#define COPY_TEXT(array, text) snprintf(array, sizeof(array), "%.*s", (int)sizeof(array) - 1, text)

_Static_assert(GPU_LIMIT <= ANSWER_GPU_LIMIT, "an answer can hold every GPU");

int64_t view_due(int64_t asked)
{
    return asked + SURVEY_TIMEOUT_NS;
}

bool view_is_ready(int64_t asked)
{
    return gpus_sampled_since(asked) || clock_ns() >= view_due(asked);
}

bool viewer_sees(const struct viewer *viewer, const struct client *client)
{
    if (client->service != SERVICE_CUDA)
        return false;
    if (viewer->only_party && (!viewer->party || client->origin.party != viewer->party))
        return false;
    return viewer->is_operator || client->tenant == viewer->tenant;
}

static bool sees_tenant(const struct viewer *viewer, const struct tenant *tenant)
{
    return viewer->is_operator || tenant == viewer->tenant;
}

static struct usage empty_usage(const struct tenant *tenant)
{
    const struct survey *survey = gpus_survey();
    return (struct usage){.measured =
                              survey->count && survey->sight != SIGHT_BLIND ? 0 : UNMEASURED,
                          .gpu_limit = tenant->allowance.gpu_memory,
                          .pinned_limit = tenant->allowance.pinned_memory,
                          .host_limit = tenant->allowance.host_memory,
                          .thread_limit = tenant->allowance.threads};
}

static void add_usage(struct usage *usage, const struct client *client)
{
    const struct ledger_slot *slot = &client->tenant->ledger->slots[client->ledger_slot];
    usage->gpu += min_u64(slot->gpu, LARGEST_CLAIM);
    usage->swapped += swapped_bytes(&client->account->swap);
    struct host_usage host = {0};
    host_usage_add(&host, slot);
    usage->pinned += host.pinned;
    usage->host += host.memory;
    usage->threads += host.threads;
    if (usage->measured != UNMEASURED)
        usage->measured += gpus_held(client->worker);
}

static uint32_t gpus_of(const struct client *client)
{
    const struct survey *survey = gpus_survey();
    uint32_t used = 0;
    uint32_t allowed = 0;
    for (unsigned i = 0; i < survey->count; i++) {
        uint32_t bit = survey->gpus[i].index < ANSWER_GPU_LIMIT ? 1U << survey->gpus[i].index : 0;
        used |= gpus_held_on(client->worker, i) ? bit : 0;
        allowed |= gpus_list_names(client->devices, &survey->gpus[i]) ? bit : 0;
    }
    return used ? used : allowed;
}

static uint64_t tighter(uint64_t limit, uint64_t other)
{
    return limit && other ? min_u64(limit, other) : max_u64(limit, other);
}

static void describe_client(struct client_row *row, const struct client *client)
{
    struct suspension_view suspension = suspension_view(client);
    int64_t age_s = time(NULL) - client->started;
    *row = (struct client_row){.id = (uint32_t)client->worker,
                               .pid = (uint32_t)client->origin.pid,
                               .usage = empty_usage(client->tenant),
                               .saved = suspension.saved_bytes,
                               .age_s = age_s > 0 ? (uint64_t)age_s : 0,
                               .idle_s = (uint64_t)suspension.idle_ns / NS_PER_S,
                               .gpus = gpus_of(client),
                               .share = client->tenant->allowance.share};
    add_usage(&row->usage, client);
    row->usage.waited_ns = client->account->swap.waited_ns;
    for (unsigned i = 0; i < SWAP_GPU_LIMIT; i++) {
        row->movable += min_u64(client->account->swap.gpus[i].movable, LARGEST_CLAIM);
        row->shared += min_u64(client->account->swap.gpus[i].shared, LARGEST_CLAIM);
    }
    row->usage.gpu_limit =
        tighter(row->usage.gpu_limit, tighter(client->gpu_limit, client->origin.token_memory));
    COPY_TEXT(row->tenant, client->tenant->name);
    COPY_TEXT(row->command, client->origin.command);
    COPY_TEXT(row->address, client->origin.address);
    bool is_held = suspension.held && suspension.activity == ACTIVITY_SUSPENDED;
    COPY_TEXT(row->state, is_held ? "held" : activity_name(suspension.activity));
    COPY_TEXT(row->blocker, suspension.blocker ? suspension.blocker : "");
    COPY_TEXT(row->swap_blocker, suspension.swap_blocker ? suspension.swap_blocker : "");
}

static void describe_tenant(struct tenant_row *row, const struct tenant *tenant)
{
    *row = (struct tenant_row){.usage = empty_usage(tenant),
                               .module_cache = tenant->ledger->cache_bytes[CACHE_MODULES],
                               .compile_cache = tenant->ledger->cache_bytes[CACHE_COMPILED],
                               .weight_cache = tenant->ledger->weight_bytes,
                               .cache_limit = tenant->allowance.cache,
                               .client_limit = tenant->allowance.clients,
                               .share = tenant->allowance.share};
    row->usage.waited_ns = tenant->room_wait_ns;
    COPY_TEXT(row->name, tenant->name);
    for (const struct client *client = clients_first(); client; client = client->next) {
        if (client->tenant != tenant)
            continue;
        add_usage(&row->usage, client);
        if (client->service != SERVICE_CUDA)
            continue;
        row->clients++;
        row->suspended += suspension_view(client).is_suspended;
    }
}

static void describe_gpu(struct gpu_row *row, const struct gpu_facts *gpu)
{
    *row = (struct gpu_row){.index = gpu->index,
                            .utilisation = gpu->utilisation,
                            .total = gpu->total,
                            .used = gpu->total - min_u64(gpu->free, gpu->total)};
    COPY_TEXT(row->uuid, gpu->uuid);
    COPY_TEXT(row->name, gpu->name);
}

static struct room room_for(const struct tenant *tenant)
{
    struct tenant_row now;
    describe_tenant(&now, tenant);
    struct room room = {.slots = UNLIMITED_SLOTS};
    if (now.client_limit)
        room.slots = now.client_limit - (uint32_t)min_u64(now.clients, now.client_limit);
    const struct survey *survey = gpus_survey();
    uint64_t swap_left = sub_sat(swap_usable(), swap_space_now().needed);
    room.gpu_memory = survey->count ? 0 : UNMEASURED;
    for (const struct gpu_facts *gpu = survey->gpus; gpu < survey->gpus + survey->count; gpu++) {
        if (!gpus_offers(gpu) || !gpus_list_names(tenant->allowance.devices, gpu))
            continue;
        room.gpus++;
        room.gpu_memory = max_u64(
            room.gpu_memory, gpu->total ? min_u64(gpu->free + swap_left, gpu->total) : UNMEASURED);
    }
    uint64_t quota = now.usage.gpu_limit;
    if (quota)
        room.gpu_memory = min_u64(room.gpu_memory, quota - min_u64(now.usage.gpu, quota));
    return room;
}

static void count_rows(struct answer *answer, const struct viewer *viewer)
{
    answer->gpu_count = viewer->is_operator ? gpus_survey()->count : 0;
    for (const struct tenant *tenant = tenants_first(); tenant; tenant = tenant->next)
        answer->tenant_count += sees_tenant(viewer, tenant);
    for (const struct client *client = clients_first(); client; client = client->next)
        answer->client_count += viewer_sees(viewer, client);
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct tenant_row *)a)->name, ((const struct tenant_row *)b)->name);
}

static int by_tenant_and_id(const void *a, const void *b)
{
    const struct client_row *left = a;
    const struct client_row *right = b;
    int order = strcmp(left->tenant, right->tenant);
    return order ? order : (left->id > right->id) - (left->id < right->id);
}

static void fill_rows(const struct answer *answer, const struct viewer *viewer)
{
    for (size_t i = 0; i < answer->gpu_count; i++)
        describe_gpu(&answer_gpus(answer)[i], &gpus_survey()->gpus[i]);
    struct tenant_row *tenant_row = answer_tenants(answer);
    for (const struct tenant *tenant = tenants_first(); tenant; tenant = tenant->next)
        if (sees_tenant(viewer, tenant))
            describe_tenant(tenant_row++, tenant);
    struct client_row *client_row = answer_clients(answer);
    for (const struct client *client = clients_first(); client; client = client->next)
        if (viewer_sees(viewer, client))
            describe_client(client_row++, client);
    qsort(answer_tenants(answer), answer->tenant_count, sizeof *tenant_row, by_name);
    qsort(answer_clients(answer), answer->client_count, sizeof *client_row, by_tenant_and_id);
}

struct answer *view_compose(const struct viewer *viewer, bool with_rows)
{
    struct answer header = {.version = INQUIRY_VERSION};
    header.flags |= manager_is_draining ? ANSWER_DRAINING : 0;
    header.flags |= viewer->is_operator ? ANSWER_SHOWS_ALL : 0;
    header.swap_size = swap_size;
    header.swap_used = viewer->is_operator ? swap_space_now().needed : UNMEASURED;
    if (viewer->tenant)
        header.room = room_for(viewer->tenant);
    if (with_rows) {
        host_usage_refresh();
        count_rows(&header, viewer);
    }
    struct answer *answer = calloc(1, answer_size(&header));
    if (!answer)
        return NULL;
    *answer = header;
    if (with_rows)
        fill_rows(answer, viewer);
    return answer;
}
