#include "server/control/metrics_text.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/text.h"
#include "server/control/view.h"
#include "server/state/loop.h"

#define ABSENT (-1.0) // no sample is written

enum tenant_metric {
    CLIENTS,
    SUSPENDED_CLIENTS,
    CLIENT_LIMIT,
    MEMORY,
    MEASURED_MEMORY,
    MEMORY_LIMIT,
    RESIDENT,
    SWAPPED,
    SWAPPED_IN,
    SWAPPED_OUT,
    ROOM_WAIT,
    PINNED,
    PINNED_LIMIT,
    HOST_MEMORY,
    HOST_MEMORY_LIMIT,
    THREADS,
    THREADS_LIMIT,
    MODULE_CACHE,
    COMPILE_CACHE,
    WEIGHT_CACHE,
    CACHE_LIMIT,
    SHARE,
    GPU_SECONDS,
    ADMISSIONS,
    REFUSALS,
    SUSPENSIONS,
    TENANT_METRIC_COUNT
};

enum gpu_metric {
    GPU_USED,
    GPU_TOTAL,
    GPU_UTILISATION,
    GPU_METRIC_COUNT
};

// A name that ends in _total is a counter's, and any other a gauge's.
struct family {
    const char *name;
    const char *help;
};

static const struct family tenant_families[TENANT_METRIC_COUNT] = {
    [CLIENTS] = {"tenant_clients", "CUDA clients, the suspended ones included"},
    [SUSPENDED_CLIENTS] = {"tenant_suspended_clients", "Clients that are suspended"},
    [CLIENT_LIMIT] = {"tenant_clients_limit", "The most clients allowed, if there is a limit"},
    [MEMORY] = {"tenant_memory_bytes", "GPU memory, as the workers count it"},
    [MEASURED_MEMORY] = {"tenant_nvml_memory_bytes", "GPU memory, if NVML can see the workers"},
    [MEMORY_LIMIT] = {"tenant_memory_limit_bytes", "The quota of GPU memory, if there is one"},
    [RESIDENT] = {"tenant_resident_bytes", "The part of its GPU memory that is on a GPU"},
    [SWAPPED] = {"tenant_swapped_bytes", "The part of its GPU memory that is swapped out"},
    [SWAPPED_IN] = {"tenant_swapped_in_bytes_total", "Copied from swap to a GPU"},
    [SWAPPED_OUT] = {"tenant_swapped_out_bytes_total", "Copied from a GPU to swap"},
    [ROOM_WAIT] = {"tenant_room_wait_seconds_total", "Time that clients waited for room on a GPU"},
    [PINNED] = {"tenant_pinned_bytes", "Pinned host memory"},
    [PINNED_LIMIT] = {"tenant_pinned_limit_bytes", "The quota of pinned memory, if there is one"},
    [HOST_MEMORY] = {"tenant_host_memory_bytes", "All its memory on the server's machine"},
    [HOST_MEMORY_LIMIT] = {"tenant_host_memory_limit_bytes", "The limit on that, if there is one"},
    [THREADS] = {"tenant_threads", "The threads of its workers and gateways"},
    [THREADS_LIMIT] = {"tenant_threads_limit", "The most threads allowed, if there is a limit"},
    [MODULE_CACHE] = {"tenant_module_cache_bytes", "The disk space of its cached modules"},
    [COMPILE_CACHE] = {"tenant_compile_cache_bytes", "The disk space of its compiled PTX"},
    [WEIGHT_CACHE] = {"tenant_weight_cache_bytes", "The disk space of its cached weights"},
    [CACHE_LIMIT] = {"tenant_cache_limit_bytes", "The disk space allowed for each cache"},
    [SHARE] = {"tenant_share", "The weight on a contested GPU"},
    [GPU_SECONDS] = {"tenant_gpu_seconds_total",
                     "GPU time, counted while shares have to be watched"},
    [ADMISSIONS] = {"tenant_admissions_total", "CUDA clients admitted"},
    [REFUSALS] = {"tenant_refusals_total", "CUDA clients refused"},
    [SUSPENSIONS] = {"tenant_suspensions_total", "Times that a client was suspended"},
};

static const struct family gpu_families[GPU_METRIC_COUNT] = {
    [GPU_USED] = {"gpu_memory_used_bytes", "Memory that is not free, whoever holds it"},
    [GPU_TOTAL] = {"gpu_memory_size_bytes", "All of the GPU's memory"},
    [GPU_UTILISATION] = {"gpu_utilisation_ratio", "The share of recent time in which a kernel ran"},
};

static void put_family(FILE *out, const struct family *family)
{
    bool counts = strcmp(strrchr(family->name, '_') ?: "", "_total") == 0;
    fprintf(out, "# HELP culvert_%s %s.\n# TYPE culvert_%s %s\n", family->name, family->help,
            family->name, counts ? "counter" : "gauge");
}

static void put_label(FILE *out, const char *before, const char *text)
{
    fprintf(out, "%s=\"", before);
    text_print(out, text, TEXT_LABEL);
    fputc('"', out);
}

static double unless(uint64_t value, uint64_t absent)
{
    return value == absent ? ABSENT : (double)value;
}

static double tenant_value(const struct tenant_row *row, enum tenant_metric metric)
{
    const struct tenant *tenant = tenant_named(row->name);
    const double values[TENANT_METRIC_COUNT] = {
        [CLIENTS] = row->clients,
        [SUSPENDED_CLIENTS] = row->suspended,
        [CLIENT_LIMIT] = unless(row->client_limit, 0),
        [MEMORY] = (double)row->usage.gpu,
        [MEASURED_MEMORY] = unless(row->usage.measured, UNMEASURED),
        [MEMORY_LIMIT] = unless(row->usage.gpu_limit, 0),
        [RESIDENT] = (double)sub_sat(row->usage.gpu, row->usage.swapped),
        [SWAPPED] = (double)row->usage.swapped,
        [SWAPPED_IN] = (double)tenant->swapped_in,
        [SWAPPED_OUT] = (double)tenant->swapped_out,
        [ROOM_WAIT] = (double)row->usage.waited_ns / NS_PER_S,
        [PINNED] = (double)row->usage.pinned,
        [PINNED_LIMIT] = unless(row->usage.pinned_limit, 0),
        [HOST_MEMORY] = (double)row->usage.host,
        [HOST_MEMORY_LIMIT] = unless(row->usage.host_limit, 0),
        [THREADS] = (double)row->usage.threads,
        [THREADS_LIMIT] = unless(row->usage.thread_limit, 0),
        [MODULE_CACHE] = (double)row->module_cache,
        [COMPILE_CACHE] = (double)row->compile_cache,
        [WEIGHT_CACHE] = (double)row->weight_cache,
        [CACHE_LIMIT] = (double)row->cache_limit,
        [SHARE] = row->share,
        [GPU_SECONDS] = (double)tenant->gpu_ns / NS_PER_S,
        [ADMISSIONS] = (double)tenant->admitted,
        [REFUSALS] = (double)tenant->refused,
        [SUSPENSIONS] = (double)tenant->suspensions,
    };
    return values[metric];
}

static double gpu_value(const struct gpu_row *row, enum gpu_metric metric)
{
    if (metric == GPU_UTILISATION)
        return row->utilisation < 0 ? ABSENT : row->utilisation / 100.0;
    return !row->total ? ABSENT : (double)(metric == GPU_USED ? row->used : row->total);
}

static void put_tenants(FILE *out, const struct answer *answer, enum tenant_metric metric)
{
    put_family(out, &tenant_families[metric]);
    for (size_t i = 0; i < answer->tenant_count; i++) {
        const struct tenant_row *row = &answer_tenants(answer)[i];
        double value = tenant_value(row, metric);
        if (value < 0)
            continue;
        fprintf(out, "culvert_%s", tenant_families[metric].name);
        put_label(out, "{tenant", row->name);
        fprintf(out, "} %.15g\n", value);
    }
}

static void put_gpus(FILE *out, const struct answer *answer, enum gpu_metric metric)
{
    put_family(out, &gpu_families[metric]);
    for (size_t i = 0; i < answer->gpu_count; i++) {
        const struct gpu_row *row = &answer_gpus(answer)[i];
        double value = gpu_value(row, metric);
        if (value < 0)
            continue;
        fprintf(out, "culvert_%s{gpu=\"%u\"", gpu_families[metric].name, row->index);
        put_label(out, ",uuid", row->uuid);
        put_label(out, ",model", row->name);
        fprintf(out, "} %.15g\n", value);
    }
}

bool metrics_write(FILE *out)
{
    struct answer *answer = view_compose(&(struct viewer){.is_operator = true}, true);
    if (!answer)
        return false;
    put_family(out, &(struct family){"build_info", "The release of culvert, in the labels"});
    fprintf(out, "culvert_build_info{version=\"" CULVERT_VERSION "\",protocol=\"%u\"} 1\n",
            PROTOCOL_VERSION);
    put_family(out, &(struct family){"draining", "1 while the server waits for its last clients"});
    fprintf(out, "culvert_draining %d\n", manager_is_draining);
    put_family(out, &(struct family){"swap_size_bytes", "The host memory set aside for swap"});
    fprintf(out, "culvert_swap_size_bytes %" PRIu64 "\n", answer->swap_size);
    put_family(out, &(struct family){"swap_used_bytes", "The part of that which is in use"});
    fprintf(out, "culvert_swap_used_bytes %" PRIu64 "\n", answer->swap_used);
    for (enum tenant_metric metric = 0; metric < TENANT_METRIC_COUNT; metric++)
        put_tenants(out, answer, metric);
    for (enum gpu_metric metric = 0; metric < GPU_METRIC_COUNT; metric++)
        put_gpus(out, answer, metric);
    free(answer);
    return true;
}
