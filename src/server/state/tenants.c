#include "server/state/tenants.h"

#include <inttypes.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "os/cgroup.h"
#include "server/state/cgroups.h"
#include "server/state/run_folder.h"
#include "server/state/tenants_file.h"

// Workers' users come from the first of these that the server's user namespace has. No account
// manager hands out ids from the first.
static const struct span user_ranges[] = {{0x70000000, 0x08000000}, {50000, 10000}};

static struct tenant *tenants;
static struct tenant **last = &tenants;
static struct handle_map by_name, by_user;
static struct allowance defaults = {.share = DEFAULT_SHARE};
static bool is_taking_over = true;
static struct policy policy;
static const char *policy_path;
static const struct listener *own_listeners;
static size_t own_listener_count;

struct tenant *tenants_first(void)
{
    return tenants;
}

static bool is_listened_on(const char *path)
{
    for (size_t i = 0; i < own_listener_count; i++)
        if (own_listeners[i].address.scheme == SCHEME_UNIX &&
            strcmp(own_listeners[i].address.place.sun_path, path) == 0)
            return true;
    return false;
}

// A private server's only tenant is the user who started it.
void tenants_set_defaults(uint64_t cache_bytes)
{
    defaults.cache = cache_bytes;
    defaults.weights = DEFAULT_WEIGHT_BYTES;
    if (!manager_is_private) {
        defaults.host_memory = round_down(machine_memory_limit() / 4 * 3, MIB);
        defaults.threads = (unsigned)min_u64(machine_thread_limit() / 2, THREAD_LIMIT);
    }
}

static void apply_policy(struct tenant *tenant)
{
    if (tenant->allowance.share || is_taking_over) // it may hold what its old limits allowed
        tenant->tolerated_bytes = tenant->tolerated_threads = UINT64_MAX;
    tenant->allowance = policy_allowance(&policy, tenant->name, &defaults);
    tenant->ledger->gpu_limit = tenant->allowance.gpu_memory;
    tenant->ledger->pinned_limit = tenant->allowance.pinned_memory;
    tenant->ledger->host_limit = tenant->allowance.host_memory;
    tenant->ledger->thread_limit = tenant->allowance.threads;
    tenant->ledger->cache_limit = tenant->allowance.cache;
    tenant->ledger->weight_limit = tenant->allowance.weights;
    cgroups_limit(tenant->name, with_slack(tenant->allowance.host_memory),
                  with_slack(tenant->allowance.threads));
}

// With a misspelt socket, whoever reached the real one would be taken for the operator.
static bool check_sockets(const struct policy *read, struct problem *problem)
{
    for (size_t i = 0; i < read->count; i++) {
        const struct section *section = &read->sections[i];
        if (*section->socket && !is_listened_on(section->socket))
            return problem_set(
                problem,
                "%.200s, line %u: the server does not listen on this tenant's socket; "
                "start it with --listen unix:%s",
                policy_path, section->line, section->socket);
    }
    return true;
}

bool tenants_reload(struct problem *problem)
{
    struct policy read;
    if (!policy_read(policy_path, &read, problem))
        return false;
    if (!check_sockets(&read, problem)) {
        policy_free(&read);
        return false;
    }
    policy_free(&policy);
    policy = read;
    for (struct tenant *tenant = tenants; tenant; tenant = tenant->next)
        apply_policy(tenant);
    return true;
}

bool tenants_open(const char *path, const struct listener *listeners, size_t listener_count,
                  struct problem *problem)
{
    policy_path = path;
    own_listeners = listeners;
    own_listener_count = listener_count;
    return !path || tenants_reload(problem);
}

static bool namespace_has(const char *map, struct span ids)
{
    FILE *file = fopen(map, "re");
    bool found = !file; // a kernel without user namespaces
    char line[128];
    while (!found && fgets(line, sizeof line, file)) {
        char *rest;
        uint64_t first = strtoull(line, &rest, 10);
        strtoull(rest, &rest, 10);
        found = first <= ids.start && ids.start + ids.size <= first + strtoull(rest, NULL, 10);
    }
    if (file)
        fclose(file);
    return found;
}

uint64_t strong_hash(const char *tenant, uint64_t number)
{
    char text[TENANT_BYTES + 32];
    uint64_t digest[SHA256_DIGEST_LENGTH / sizeof(uint64_t)] = {0};
    snprintf(text, sizeof text, "%s %" PRIu64, tenant, number);
    SHA256((const uint8_t *)text, strlen(text), (uint8_t *)digest);
    return digest[0] | 1;
}

// From the name, so that it is the same after a restart. Zero if the server cannot change users.
static uint32_t choose_user(const char *name)
{
    uint64_t digest[SHA256_DIGEST_LENGTH / sizeof(uint64_t)];
    SHA256((const uint8_t *)name, strlen(name), (uint8_t *)digest);
    for (size_t i = 0; geteuid() == 0 && i < COUNT_OF(user_ranges); i++) {
        struct span ids = user_ranges[i];
        if (!namespace_has("/proc/self/uid_map", ids) || !namespace_has("/proc/self/gid_map", ids))
            continue;
        for (uint64_t step = 0; step < ids.size; step++) {
            uint64_t user = ids.start + (digest[0] % ids.size + step) % ids.size;
            if (!handle_map_get(&by_user, user))
                return (uint32_t)user;
        }
    }
    return 0;
}

void tenants_end_takeover(void)
{
    is_taking_over = false;
}

struct tenant *tenant_named(const char *name)
{
    uint64_t key = strong_hash(name, 0);
    struct tenant *tenant = handle_map_get(&by_name, key);
    if (tenant || !(tenant = calloc(1, sizeof *tenant)))
        return tenant;
    char file[TENANT_BYTES + 32];
    snprintf(tenant->name, sizeof tenant->name, "%s", name);
    snprintf(file, sizeof file, "%s.ledger%d", name, ACCOUNT_VERSION);
    tenant->ledger =
        run_file_map(file, sizeof *tenant->ledger, is_taking_over, &tenant->ledger_file);
    if (!tenant->ledger || !handle_map_put(&by_name, key, tenant) ||
        !child_log_open(&tenant->log, tenant->name)) {
        int cause = errno;
        handle_map_take(&by_name, key);
        if (tenant->ledger) {
            munmap(tenant->ledger, sizeof *tenant->ledger);
            close(tenant->ledger_file);
        }
        free(tenant);
        errno = cause;
        return NULL;
    }
    if ((tenant->user = choose_user(name)))
        handle_map_put(&by_user, tenant->user, tenant);
    apply_policy(tenant);
    *last = tenant;
    last = &tenant->next;
    return tenant;
}

// A user's id says little in a container: whoever starts one picks it. So there it gives no power,
// and shows only that container's clients.
struct tenant *tenant_of(struct origin *origin)
{
    const char *name = origin->tenant;
    bool is_servers_user = false;
    if (!*origin->token_id &&
        strncmp(name, LOCAL_TENANT_PREFIX, strlen(LOCAL_TENANT_PREFIX)) == 0) {
        uid_t user = (uid_t)strtoul(name + strlen(LOCAL_TENANT_PREFIX), NULL, 10);
        const struct section *section = policy_socket_owner(&policy, origin->entrance);
        is_servers_user = !section && (user == 0 || user == geteuid());
        origin->container = section || manager_is_private ? 0 : origin->container;
        section = section ? section : policy_user_owner(&policy, user);
        name = section ? section->tenant : name;
    } else {
        origin->container = 0;
    }
    struct tenant *tenant = tenant_named(name);
    origin->is_operator =
        !origin->container && (is_servers_user || (tenant && tenant->allowance.is_operator));
    return tenant;
}

struct tenant *tenant_expected(size_t turn)
{
    struct origin own = {0};
    snprintf(own.tenant, sizeof own.tenant, LOCAL_TENANT_FORMAT, geteuid());
    return policy.count ? tenant_named(policy.sections[turn % policy.count].tenant)
                        : tenant_of(&own);
}
