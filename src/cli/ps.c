#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/common/asking.h"
#include "cli/common/listing.h"

#define JSON_VERSION 1 // fields may be added without raising it

// These print a field that is not the first of its object.
static void put_number(const char *key, uint64_t value)
{
    printf(", \"%s\": %" PRIu64, key, value);
}

static void put_number_unless(const char *key, uint64_t value, uint64_t absent)
{
    if (value == absent)
        printf(", \"%s\": null", key);
    else
        put_number(key, value);
}

static void put_text(const char *key, const char *text)
{
    printf(", \"%s\": ", key);
    if (*text)
        print_json_string(text);
    else
        fputs("null", stdout);
}

static void put_flag(const char *key, bool flag)
{
    printf(", \"%s\": %s", key, flag ? "true" : "false");
}

static void put_usage(const struct usage *usage)
{
    put_number("memory", usage->gpu);
    put_number_unless("memory_nvml", usage->measured, UNMEASURED);
    put_number_unless("memory_limit", usage->gpu_limit, 0);
    put_number("memory_resident", sub_sat(usage->gpu, usage->swapped));
    put_number("memory_swapped", usage->swapped);
    put_number("waited_milliseconds", usage->waited_ns / NS_PER_MS);
    put_number("pinned", usage->pinned);
    put_number_unless("pinned_limit", usage->pinned_limit, 0);
    put_number("host_memory", usage->host);
    put_number_unless("host_memory_limit", usage->host_limit, 0);
    put_number("threads", usage->threads);
    put_number_unless("thread_limit", usage->thread_limit, 0);
}

static void put_gpu(const struct gpu_row *gpu)
{
    printf("\"index\": %u", gpu->index);
    put_text("uuid", gpu->uuid);
    put_text("name", gpu->name);
    put_number_unless("memory_used", gpu->total ? gpu->used : UNMEASURED, UNMEASURED);
    put_number_unless("memory_total", gpu->total, 0);
    put_number_unless("utilisation_percent",
                      gpu->utilisation < 0 ? UNMEASURED : (uint64_t)gpu->utilisation, UNMEASURED);
}

static void put_tenant(const struct tenant_row *tenant)
{
    fputs("\"name\": ", stdout);
    print_json_string(tenant->name);
    put_number("clients", tenant->clients);
    put_number_unless("client_limit", tenant->client_limit, 0);
    put_number("suspended", tenant->suspended);
    put_usage(&tenant->usage);
    put_number("module_cache", tenant->module_cache);
    put_number("compile_cache", tenant->compile_cache);
    put_number("weight_cache", tenant->weight_cache);
    put_number("cache_limit", tenant->cache_limit);
    put_number("share", tenant->share);
}

static void put_client(const struct client_row *client)
{
    printf("\"id\": %u", client->id);
    put_text("tenant", client->tenant);
    put_number_unless("pid", client->pid, 0);
    put_text("command", client->command);
    put_text("address", client->address);
    fputs(", \"gpus\": [", stdout);
    for (int index = 0, count = 0; index < ANSWER_GPU_LIMIT; index++)
        if (client->gpus >> index & 1)
            printf(count++ ? ", %d" : "%d", index);
    putchar(']');
    put_usage(&client->usage);
    put_number("memory_saved", client->saved);
    put_number("memory_fixed", fixed_bytes(client));
    put_number("memory_shared", client->shared);
    put_number("share", client->share);
    put_number("age_seconds", client->age_s);
    put_number("idle_seconds", client->idle_s);
    put_text("state", client->state);
    put_text("cannot_suspend", client->blocker);
    put_text("cannot_swap", client->swap_blocker);
}

static void begin_row(size_t index)
{
    fputs(index ? ",\n  {" : "\n  {", stdout);
}

static void print_json(const struct answer *answer)
{
    printf("{\"version\": %d", JSON_VERSION);
    put_flag("operator", answer->flags & ANSWER_SHOWS_ALL);
    put_flag("draining", answer->flags & ANSWER_DRAINING);
    put_number("swap_size", answer->swap_size);
    put_number_unless("swap_used", answer->swap_used, UNMEASURED);
    printf(",\n \"room\": {\"gpus\": %u", answer->room.gpus);
    put_number_unless("memory", answer->room.gpu_memory, UNMEASURED);
    put_number_unless("clients", answer->room.slots, UNLIMITED_SLOTS);
    fputs("},\n \"gpus\": [", stdout);
    for (size_t i = 0; i < answer->gpu_count; i++) {
        begin_row(i);
        put_gpu(&answer_gpus(answer)[i]);
        putchar('}');
    }
    fputs("],\n \"tenants\": [", stdout);
    for (size_t i = 0; i < answer->tenant_count; i++) {
        begin_row(i);
        put_tenant(&answer_tenants(answer)[i]);
        putchar('}');
    }
    fputs("],\n \"clients\": [", stdout);
    for (size_t i = 0; i < answer->client_count; i++) {
        begin_row(i);
        put_client(&answer_clients(answer)[i]);
        putchar('}');
    }
    puts("]}");
}

static int ps(char **arguments)
{
    struct target target = {0};
    bool json = false;
    struct options options = {&ps_command, arguments};
    while (options_remain(&options))
        if (!asking_option(&options, &target) && !option_flag(&options, "--json", &json))
            option_unknown(&options);
    options_expect_end(&options);
    struct answer *answer = ask(&ps_command, &target, VERB_LIST, 0);
    if (!answer)
        return EXIT_FAILURE;
    setlocale(LC_CTYPE, "");
    if (json)
        print_json(answer);
    else
        list_clients(&(struct page){0}, answer);
    if (!json)
        list_swap(&(struct page){0}, answer);
    free(answer);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return EXIT_SUCCESS;
    log_error("cannot write the list: %s; send it elsewhere", strerror(errno));
    return EXIT_FAILURE;
}

const struct command ps_command = {
    .name = "ps",
    .arguments = ASKING_ARGUMENTS " [--json]",
    .summary = "List a server's clients: all of them for its operator, else your tenant's",
    .options = ASKING_OPTIONS "  --json         print them, the tenants and the GPUs as JSON\n",
    .run = ps,
};
