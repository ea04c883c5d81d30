#include "cli/common/listing.h"
#include "base/clock.h"

#include <inttypes.h>
#include <stdio.h>

#define SIZE_TEXT_BYTES 16
#define MINUTE 60
#define HOUR 3600
#define DAY 86400

static void spell_size(char text[SIZE_TEXT_BYTES], uint64_t bytes)
{
    if (!bytes || bytes == UNMEASURED) {
        snprintf(text, SIZE_TEXT_BYTES, bytes ? "-" : "0");
        return;
    }
    const char *unit = "BKMGTPE";
    double value = (double)bytes;
    while (value >= KIB) {
        value /= KIB;
        unit++;
    }
    snprintf(text, SIZE_TEXT_BYTES, "%.*f%c", value < 100 && *unit != 'B', value, *unit);
}

static void spell_use(char cell[CELL_BYTES], uint64_t used, uint64_t limit)
{
    char texts[2][SIZE_TEXT_BYTES];
    spell_size(texts[0], used);
    spell_size(texts[1], limit);
    snprintf(cell, CELL_BYTES, "%s%s%s", texts[0], limit ? "/" : "", limit ? texts[1] : "");
}

static void spell_age(char cell[CELL_BYTES], uint64_t seconds)
{
    unsigned rest = seconds % DAY;
    if (seconds < MINUTE)
        snprintf(cell, CELL_BYTES, "%us", rest);
    else if (seconds < HOUR)
        snprintf(cell, CELL_BYTES, "%um%02us", rest / MINUTE, rest % MINUTE);
    else if (seconds < DAY)
        snprintf(cell, CELL_BYTES, "%uh%02um", rest / HOUR, rest % HOUR / MINUTE);
    else
        snprintf(cell, CELL_BYTES, "%" PRIu64 "d%02uh", seconds / DAY, rest / HOUR);
}

static void spell_gpus(char cell[CELL_BYTES], uint32_t gpus)
{
    snprintf(cell, CELL_BYTES, "-");
    for (int index = 0, used = 0; index < ANSWER_GPU_LIMIT; index++)
        if (gpus >> index & 1)
            used += snprintf(cell + used, CELL_BYTES - used, used ? ",%d" : "%d", index);
}

static void fill_gpu(const void *rows, size_t row, char cells[COLUMN_LIMIT][CELL_BYTES])
{
    const struct gpu_row *gpu = (const struct gpu_row *)rows + row;
    snprintf(*cells++, CELL_BYTES, "%u", gpu->index);
    snprintf(*cells++, CELL_BYTES, "%s", gpu->name);
    spell_use(*cells++, gpu->total ? gpu->used : UNMEASURED, gpu->total);
    snprintf(*cells, CELL_BYTES, gpu->utilisation < 0 ? "-" : "%d%%", gpu->utilisation);
}

static void fill_tenant(const void *rows, size_t row, char cells[COLUMN_LIMIT][CELL_BYTES])
{
    const struct tenant_row *tenant = (const struct tenant_row *)rows + row;
    snprintf(*cells++, CELL_BYTES, "%s", tenant->name);
    snprintf(*cells++, CELL_BYTES, tenant->client_limit ? "%u/%u" : "%u", tenant->clients,
             tenant->client_limit);
    snprintf(*cells++, CELL_BYTES, "%u", tenant->suspended);
    spell_use(*cells++, tenant->usage.gpu, tenant->usage.gpu_limit);
    spell_size(*cells++, tenant->usage.measured);
    spell_use(*cells++, tenant->usage.pinned, tenant->usage.pinned_limit);
    spell_use(*cells++, tenant->usage.host, tenant->usage.host_limit);
    snprintf(*cells++, CELL_BYTES, tenant->usage.thread_limit ? "%" PRIu64 "/%" PRIu64 : "%" PRIu64,
             tenant->usage.threads, tenant->usage.thread_limit);
    spell_size(*cells++, tenant->module_cache + tenant->compile_cache + tenant->weight_cache);
    snprintf(*cells, CELL_BYTES, "%u", tenant->share);
}

static void fill_client(const void *rows, size_t row, char cells[COLUMN_LIMIT][CELL_BYTES])
{
    const struct client_row *client = (const struct client_row *)rows + row;
    snprintf(*cells++, CELL_BYTES, "%u", client->id);
    snprintf(*cells++, CELL_BYTES, "%s", client->tenant);
    snprintf(*cells++, CELL_BYTES, client->pid ? "%u" : "-", client->pid);
    snprintf(*cells++, CELL_BYTES, "%s", *client->command ? client->command : "-");
    snprintf(*cells++, CELL_BYTES, "%s", *client->address ? client->address : "local");
    spell_gpus(*cells++, client->gpus);
    spell_use(*cells++, client->usage.gpu, client->usage.gpu_limit);
    spell_size(*cells++, client->usage.measured);
    spell_use(*cells++, client->usage.pinned, client->usage.pinned_limit);
    spell_size(*cells++, client->usage.host);
    snprintf(*cells++, CELL_BYTES, "%" PRIu64, client->usage.threads);
    snprintf(*cells++, CELL_BYTES, "%u", client->share);
    spell_age(*cells++, client->age_s);
    if (*client->blocker)
        snprintf(*cells, CELL_BYTES, "%s (cannot be suspended: %s)", client->state,
                 client->blocker);
    else
        snprintf(*cells, CELL_BYTES, "%s", client->state);
}

static void fill_swap(const void *rows, size_t row, char cells[COLUMN_LIMIT][CELL_BYTES])
{
    const struct client_row *client = (const struct client_row *)rows + row;
    char shared[SIZE_TEXT_BYTES];
    snprintf(*cells++, CELL_BYTES, "%u", client->id);
    spell_size(*cells++, sub_sat(client->usage.gpu, client->usage.swapped));
    spell_size(*cells++, client->usage.swapped);
    snprintf(*cells++, CELL_BYTES, "%.1fs", (double)client->usage.waited_ns / NS_PER_S);
    spell_size(*cells++, fixed_bytes(client) + (*client->swap_blocker ? client->movable : 0));
    spell_size(shared, client->shared);
    if (*client->swap_blocker)
        snprintf(*cells, CELL_BYTES, "%s", client->swap_blocker);
    else if (client->shared)
        snprintf(*cells, CELL_BYTES, "%s shared with other processes; the rest is the driver's",
                 shared);
    else
        snprintf(*cells, CELL_BYTES,
                 "the driver's: contexts, code, arrays, graphs, small allocations");
}

void list_swap(struct page *page, const struct answer *answer)
{
    static const char *const headings[] = {"ID",    "RESIDENT",  "SWAPPED", "WAITED",
                                           "FIXED", "WHY FIXED", NULL};
    char use[CELL_BYTES];
    if (!answer->swap_size)
        return;
    spell_use(use, answer->swap_used, answer->swap_size);
    page_line(page, "%s", "");
    page_line(page, "swap %s", use);
    page_table(page,
               &(struct table){headings, answer->client_count, fill_swap, answer_clients(answer)});
}

void list_gpus(struct page *page, const struct answer *answer)
{
    static const char *const headings[] = {"GPU", "NAME", "MEMORY", "BUSY", NULL};
    page_table(page, &(struct table){headings, answer->gpu_count, fill_gpu, answer_gpus(answer)});
}

void list_tenants(struct page *page, const struct answer *answer)
{
    static const char *const headings[] = {"TENANT", "CLIENTS", "SUSPENDED", "MEMORY",
                                           "NVML",   "PINNED",  "HOST",      "THREADS",
                                           "CACHES", "SHARE",   NULL};
    page_table(
        page, &(struct table){headings, answer->tenant_count, fill_tenant, answer_tenants(answer)});
}

void list_clients(struct page *page, const struct answer *answer)
{
    static const char *const headings[] = {"ID",      "TENANT", "PID",  "COMMAND", "ADDRESS",
                                           "GPUS",    "MEMORY", "NVML", "PINNED",  "HOST",
                                           "THREADS", "SHARE",  "AGE",  "STATE",   NULL};
    page_table(
        page, &(struct table){headings, answer->client_count, fill_client, answer_clients(answer)});
}
