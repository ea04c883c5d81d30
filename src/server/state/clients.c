#include "server/state/clients.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "net/auth/hex.h"
#include "server/state/run_folder.h"

#define FILE_NAME_BYTES (TENANT_BYTES + 32)
#define RECORD_BYTES (DEVICE_LIST_BYTES + KIB)
#define RECORD_VERSION ACCOUNT_VERSION

static struct client *clients; // the oldest first
static struct confinement confinement;
static void (*adopt)(struct client *client);

uint64_t swap_size;
uint64_t swap_server;
void (*on_client_end)(const struct client *client);

void clients_open(const struct confinement *chosen)
{
    confinement = *chosen;
}

struct client *clients_first(void)
{
    return clients;
}

struct client *client_find(pid_t worker)
{
    struct client *client = clients;
    while (client && client->worker != worker)
        client = client->next;
    return client;
}

size_t clients_count(const struct tenant *tenant)
{
    size_t count = 0;
    for (const struct client *client = clients; client; client = client->next)
        count += client->service == SERVICE_CUDA && (!tenant || client->tenant == tenant);
    return count;
}

// Only a local client's id is one of this machine.
bool client_has_ended(const struct client *client)
{
    const struct origin *origin = &client->origin;
    return client->account->is_ending ||
           (!*origin->address && origin->pid > 0 && kill(origin->pid, 0) != 0 && errno == ESRCH);
}

bool client_shares_limit(const struct client *client, const struct origin *origin)
{
    return origin->token_memory && strcmp(client->origin.token_id, origin->token_id) == 0;
}

void name_client(const struct origin *origin, char name[CLIENT_NAME_BYTES])
{
    if (*origin->address)
        snprintf(name, CLIENT_NAME_BYTES, "process %d of %s at %s%s%s", origin->pid, origin->tenant,
                 origin->address, *origin->token_id ? " with token " : "", origin->token_id);
    else if (strncmp(origin->tenant, LOCAL_TENANT_PREFIX, strlen(LOCAL_TENANT_PREFIX)) != 0)
        snprintf(name, CLIENT_NAME_BYTES, "process %d of %s", origin->pid, origin->tenant);
    else
        snprintf(name, CLIENT_NAME_BYTES, "process %d", origin->pid);
}

static void name_file(const struct client *client, const char *suffix, char name[FILE_NAME_BYTES])
{
    snprintf(name, FILE_NAME_BYTES, "%s.%u%s", client->tenant->name, client->ledger_slot, suffix);
}

// Takes the slot, and maps its account.
static struct client *make_record(struct tenant *tenant, unsigned slot, bool is_old, int *file)
{
    struct client *client = calloc(1, sizeof *client);
    if (!client)
        return NULL;
    char name[FILE_NAME_BYTES];
    client->tenant = tenant;
    client->ledger_slot = slot;
    name_file(client, ACCOUNT_FILE_SUFFIX, name);
    if (!(client->account = run_file_map(name, sizeof *client->account, is_old, file))) {
        free(client);
        return NULL;
    }
    tenant->slot_is_taken[slot] = true;
    tenant->ledger->slots_used =
        (uint32_t)max_u64(slot + 1, min_u64(tenant->ledger->slots_used, LEDGER_SLOTS));
    return client;
}

// Before the folder changes hands, since root may lack the right to enter it afterwards.
static bool give_folder(const char *path, uid_t user, bool with_files)
{
    struct stat facts;
    if (lstat(path, &facts) == 0 && facts.st_uid == user)
        return true;
    DIR *folder = with_files ? opendir(path) : NULL;
    for (const struct dirent *entry; folder && (entry = readdir(folder));)
        if (entry->d_name[0] != '.')
            fchownat(dirfd(folder), entry->d_name, user, user, AT_SYMLINK_NOFOLLOW);
    if (folder)
        closedir(folder);
    return lchown(path, user, user) == 0;
}

struct account_terms terms_for(const struct tenant *tenant, const enum cache_kind *cache)
{
    struct account_terms terms = {
        .version = ACCOUNT_VERSION, .confined = confinement.is_wanted, .user = tenant->user};
    memcpy(terms.tenant, tenant->name, sizeof terms.tenant);
    if (!cache || !*confinement.state.folder || !tenant->allowance.cache)
        return terms;
    char name[2 * TENANT_BYTES];
    struct problem problem;
    snprintf(name, sizeof name, "%s/%s", cache_folder_names[*cache], tenant->name);
    if (!state_make_folder(&confinement.state, name, terms.cache_folder, &problem) ||
        (terms.confined && tenant->user &&
         !give_folder(terms.cache_folder, tenant->user, *cache == CACHE_MODULES)))
        *terms.cache_folder = '\0';
    return terms;
}

struct client *client_prepare(struct tenant *tenant, enum service service, int *account_file)
{
    unsigned slot = 0;
    while (slot < LEDGER_SLOTS && tenant->slot_is_taken[slot])
        slot++;
    errno = EAGAIN;
    struct client *client =
        slot < LEDGER_SLOTS ? make_record(tenant, slot, false, account_file) : NULL;
    if (!client)
        return NULL;
    client->service = service;
    bool compiles = confinement.is_wanted && service == SERVICE_CUDA;
    client->account->terms =
        terms_for(tenant, compiles ? &(enum cache_kind){CACHE_COMPILED} : NULL);
    client->account->terms.ledger_slot = slot;
    client->account->swap.size = swap_size;
    client->account->swap.server = swap_server;
    return client;
}

static void enlist(struct client *client)
{
    struct client **link = &clients;
    while (*link && (*link)->started <= client->started)
        link = &(*link)->next;
    client->next = *link;
    *link = client;
}

// One field to a line, in a fixed order; none can hold a line break.
static void write_record(const struct client *client)
{
    char name[FILE_NAME_BYTES];
    char text[RECORD_BYTES];
    const struct origin *origin = &client->origin;
    if (!process_line(client->worker, text))
        return;
    snprintf(text + strlen(text), sizeof text - strlen(text),
             "%d\n%s\n%u\n%u\n%" PRIu64 "\n%" PRId64 "\n%d\n%u\n%" PRIu64 "\n%s\n%s\n%s\n",
             RECORD_VERSION, client->tenant->name, client->ledger_slot, client->service,
             client->gpu_limit, client->started, origin->pid, origin->uid, origin->machine,
             origin->token_id, origin->address, client->devices);
    char command[2 * sizeof origin->command + 1];
    hex_write((const uint8_t *)origin->command, sizeof origin->command, command);
    snprintf(text + strlen(text), sizeof text - strlen(text),
             "%s\n%" PRIu64 "\n%" PRIu64 "\n%" PRIu64 "\n%d\n", command, origin->party,
             origin->token_memory, client->job, origin->gateway);
    name_file(client, CLIENT_FILE_SUFFIX, name);
    run_file_write(name, text);
}

void client_begin(struct client *client, const struct origin *origin, const struct hello *hello)
{
    client->origin = *origin;
    memcpy(client->origin.tenant, client->tenant->name, sizeof origin->tenant);
    client->account->memory.gpu_limit = client->gpu_limit = hello_number(hello, SETTING_MEMORY);
    client->account->memory.token_limit = origin->token_memory;
    client->tenant->ledger->slot_tokens[client->ledger_slot] =
        origin->token_memory ? strtoull(origin->token_id, NULL, 16) + 1 : 0;
    client->job = hello_number(hello, SETTING_JOB);
    client->started = time(NULL);
    struct ledger_slot *slot = &client->tenant->ledger->slots[client->ledger_slot];
    slot->heap = WORKER_BYTES;
    slot->threads = WORKER_THREADS;
    slot->gateway_threads = origin->gateway ? WORKER_THREADS : 0;
    write_record(client);
    enlist(client);
}

static void clear_slot(struct tenant *tenant, unsigned slot)
{
    memset(&tenant->ledger->slots[slot], 0, sizeof tenant->ledger->slots[slot]);
    tenant->ledger->slot_tokens[slot] = 0;
    tenant->slot_is_taken[slot] = false;
}

void client_forget(struct client *client)
{
    char name[FILE_NAME_BYTES];
    struct client **link = &clients;
    while (*link && *link != client)
        link = &(*link)->next;
    if (*link)
        *link = client->next;
    on_client_end(client);
    name_file(client, CLIENT_FILE_SUFFIX, name);
    run_file_remove(name);
    name_file(client, ACCOUNT_FILE_SUFFIX, name);
    run_file_remove(name);
    clear_slot(client->tenant, client->ledger_slot);
    munmap(client->account, sizeof *client->account);
    free(client);
}

static const char *next_text(char **rest)
{
    return *rest ? strsep(rest, "\n") : "";
}

static uint64_t next_number(char **rest)
{
    return strtoull(next_text(rest), NULL, 10);
}

static void take_over(int worker, char *rest)
{
    struct tenant *tenant =
        next_number(&rest) == RECORD_VERSION ? tenant_named(next_text(&rest)) : NULL;
    uint64_t slot = next_number(&rest);
    int file;
    struct client *client = tenant && slot < LEDGER_SLOTS && !tenant->slot_is_taken[slot]
                                ? make_record(tenant, (unsigned)slot, true, &file)
                                : NULL;
    if (!client) {
        log_warn("cannot take over worker %d from the last server; it goes on unwatched", worker);
        return;
    }
    close(file);
    struct origin *origin = &client->origin;
    client->worker = worker;
    client->service = (enum service)next_number(&rest);
    client->gpu_limit = next_number(&rest);
    client->started = (int64_t)next_number(&rest);
    origin->pid = (pid_t)next_number(&rest);
    origin->uid = (uid_t)next_number(&rest);
    origin->machine = next_number(&rest);
    memcpy(origin->tenant, tenant->name, sizeof origin->tenant);
    snprintf(origin->token_id, sizeof origin->token_id, "%s", next_text(&rest));
    snprintf(origin->address, sizeof origin->address, "%s", next_text(&rest));
    snprintf(client->devices, sizeof client->devices, "%s", next_text(&rest));
    hex_read(next_text(&rest), (uint8_t *)origin->command, sizeof origin->command - 1);
    origin->party = next_number(&rest);
    origin->token_memory = next_number(&rest);
    client->job = next_number(&rest);
    origin->gateway = (pid_t)next_number(&rest);
    enlist(client);
    adopt(client);
}

void clients_take_over(void (*adopt_worker)(struct client *client))
{
    adopt = adopt_worker;
    run_folder_visit(take_over);
    // Workers that ended while there was no manager have left their charges behind.
    for (struct tenant *tenant = tenants_first(); tenant; tenant = tenant->next)
        for (unsigned slot = 0; slot < LEDGER_SLOTS; slot++)
            if (!tenant->slot_is_taken[slot])
                clear_slot(tenant, slot);
    tenants_end_takeover();
}
