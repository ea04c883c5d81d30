#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "base/text.h"
#include "cli/common/target.h"
#include "cli/doctor/measures.h"
#include "protocol/install.h"

#define ROUND_LIMIT 99
#define COPY_LIMIT_MIB 16384
#define USUAL_COPY_MIB 256
#define LONGEST_USUAL_COPY_S 0.25
#define ROUND_TIMEOUT_S 300
#define SETTLE_US 300000 // for the last run's worker to give up its context

enum unit {
    MILLISECONDS,
    MICROSECONDS,
    GIGABYTES_A_SECOND
};

static const char *const unit_names[] = {"ms", "us", "GB/s"};

static const struct {
    const char *name;
    const char *title;
    enum unit unit;
} rows[MEASURE_COUNT] = {
    [FIRST_KERNEL] = {"time_to_first_kernel", "time to first kernel", MILLISECONDS},
    [LAUNCH_IN_BURSTS] = {"launch_in_bursts", "launch, in bursts", MICROSECONDS},
    [LAUNCH_SUSTAINED] = {"launch_sustained", "launch, sustained", MICROSECONDS},
    [LAUNCH_AND_SYNC] = {"launch_and_sync", "launch and synchronize", MICROSECONDS},
    [SMALL_DOWNLOAD] = {"copy_4_bytes_from_device", "copy 4 bytes from device", MICROSECONDS},
    [EVENT_RECORD] = {"event_record", "record an event", MICROSECONDS},
    [POINTER_QUERY] = {"pointer_query", "query a pointer", MICROSECONDS},
    [ALLOCATE_AND_FREE] = {"allocate_and_free", "allocate and free 4 MiB", MICROSECONDS},
    [PINNED_UPLOAD] = {"pinned_to_device", "pinned copy to device", GIGABYTES_A_SECOND},
    [PINNED_DOWNLOAD] = {"pinned_from_device", "pinned copy from device", GIGABYTES_A_SECOND},
    [PAGEABLE_UPLOAD] = {"pageable_to_device", "pageable copy to device", GIGABYTES_A_SECOND},
    [PAGEABLE_DOWNLOAD] = {"pageable_from_device", "pageable copy from device", GIGABYTES_A_SECOND},
};

// One way to the GPU.
struct path {
    char library[PATH_MAX];
    struct gpu_facts facts;
    double samples[MEASURE_COUNT][ROUND_LIMIT];
    double seconds[MEASURE_COUNT];
};

struct bench {
    unsigned rounds;
    unsigned copy_mib;
    bool json;
    bool has_native;
    struct target target;
    struct path native;
    struct path through;
};

static bool run_round(const struct bench *bench, struct path *path, unsigned round)
{
    struct measurement result = {.library = path->library, .copy_bytes = bench->copy_mib * MIB};
    child_call(measure_all, &result, sizeof result, ROUND_TIMEOUT_S, result.facts.problem);
    path->facts = result.facts;
    for (size_t i = 0; i < MEASURE_COUNT; i++)
        path->samples[i][round] = result.seconds[i];
    return !result.facts.problem[0];
}

// Any server may lie beyond a slow link, even one with a local address.
static bool choose_copy_size(struct bench *bench)
{
    bench->copy_mib = USUAL_COPY_MIB;
    if (bench->target.is_private)
        return true;
    struct link_measurement link = {.library = bench->through.library,
                                    .copy_s = LONGEST_USUAL_COPY_S};
    child_call(measure_link, &link, sizeof link, ROUND_TIMEOUT_S, link.facts.problem);
    if (link.facts.problem[0]) {
        log_error("the benchmark failed: %s; run `culvert doctor`", link.facts.problem);
        return false;
    }
    double rate = link.upload_rate < link.download_rate ? link.upload_rate : link.download_rate;
    while (bench->copy_mib > 1 && (double)(bench->copy_mib * MIB) > rate * LONGEST_USUAL_COPY_S)
        bench->copy_mib /= 2;
    usleep(SETTLE_US);
    return true;
}

static bool run_rounds(struct bench *bench)
{
    bench->has_native = true;
    for (unsigned round = 0; round < bench->rounds; round++) {
        if (round)
            usleep(SETTLE_US);
        bench->has_native = bench->has_native && run_round(bench, &bench->native, round);
        if (!run_round(bench, &bench->through, round)) {
            log_error("the benchmark failed: %s; run `culvert doctor`, or try a smaller --size",
                      bench->through.facts.problem);
            return false;
        }
    }
    for (size_t i = 0; i < MEASURE_COUNT; i++) {
        bench->native.seconds[i] = median_of(bench->native.samples[i], bench->rounds);
        bench->through.seconds[i] = median_of(bench->through.samples[i], bench->rounds);
    }
    return true;
}

static double figure(const struct bench *bench, const struct path *path, size_t row)
{
    double seconds = path->seconds[row];
    if (rows[row].unit == GIGABYTES_A_SECOND)
        return (double)(bench->copy_mib * MIB) / seconds / 1e9;
    return seconds * (rows[row].unit == MILLISECONDS ? 1e3 : 1e6);
}

static double time_ratio(const struct bench *bench, size_t row)
{
    return bench->through.seconds[row] / bench->native.seconds[row];
}

static void print_table(const struct bench *bench)
{
    fputs("culvert: ", stdout);
    text_print(stdout, bench->through.facts.name, TEXT_PLAIN);
    fputs(bench->has_native ? "\nnative:  " : "\nnative:  not measured: ", stdout);
    text_print(stdout, bench->has_native ? bench->native.facts.name : bench->native.facts.problem,
               TEXT_PLAIN);
    printf("\nMedians of %u run%s, with copies of %u MiB.%s\n\n%-32s", bench->rounds,
           bench->rounds == 1 ? "" : "s", bench->copy_mib,
           bench->target.sim ? " The driver is simulated: these say nothing of a GPU." : "", "");
    puts(bench->has_native ? "    native   culvert  time ratio" : "   culvert");
    for (size_t row = 0; row < MEASURE_COUNT; row++) {
        double through = figure(bench, &bench->through, row);
        int decimals = rows[row].unit == GIGABYTES_A_SECOND && through < 0.1 ? 5 : 3;
        printf("%-27s%-5s", rows[row].title, unit_names[rows[row].unit]);
        if (bench->has_native)
            printf("%10.3f%10.*f%12.2f\n", figure(bench, &bench->native, row), decimals, through,
                   time_ratio(bench, row));
        else
            printf("%10.*f\n", decimals, through);
    }
}

static void print_json(const struct bench *bench)
{
    fputs("{\n  \"version\": \"" CULVERT_VERSION "\",\n  \"device\": ", stdout);
    print_json_string(bench->through.facts.name);
    fputs(",\n  \"native_device\": ", stdout);
    if (bench->has_native)
        print_json_string(bench->native.facts.name);
    else
        fputs("null", stdout);
    printf(",\n  \"rounds\": %u,\n  \"copy_bytes\": %zu,\n  \"metrics\": {\n", bench->rounds,
           bench->copy_mib * MIB);
    for (size_t row = 0; row < MEASURE_COUNT; row++) {
        printf("    \"%s\": {\"unit\": \"%s\", \"culvert\": %.5g, ", rows[row].name,
               unit_names[rows[row].unit], figure(bench, &bench->through, row));
        if (bench->has_native)
            printf("\"native\": %.5g, \"time_ratio\": %.4g}", figure(bench, &bench->native, row),
                   time_ratio(bench, row));
        else
            fputs("\"native\": null, \"time_ratio\": null}", stdout);
        puts(row + 1 < MEASURE_COUNT ? "," : "");
    }
    puts("  }\n}");
}

static int run_bench(char **arguments)
{
    static struct bench bench = {.rounds = 3};
    struct options options = {&bench_command, arguments};
    while (options_remain(&options))
        if (!target_option(&options, &bench.target) &&
            !option_flag(&options, "--json", &bench.json) &&
            !option_number(&options, "--rounds", 1, ROUND_LIMIT, &bench.rounds) &&
            !option_number(&options, "--size", 1, COPY_LIMIT_MIB, &bench.copy_mib))
            option_unknown(&options);
    options_expect_end(&options);
    target_choose(&bench_command, &bench.target);

    struct backend local;
    if (!install_find(CLIENT_FOLDER "/" DRIVER_SONAME, bench.through.library) ||
        !backend_choose(bench.target.sim, &local) || !target_open(&bench.target))
        return EXIT_FAILURE;
    memcpy(bench.native.library, local.driver, PATH_MAX);
    if (!(bench.copy_mib || choose_copy_size(&bench)) || !run_rounds(&bench))
        return EXIT_FAILURE;
    if (bench.json)
        print_json(&bench);
    else
        print_table(&bench);
    return EXIT_SUCCESS;
}

const struct command bench_command = {
    .name = "bench",
    .arguments = TARGET_ARGUMENTS " [--json] [--rounds N] [--size MIB]",
    .summary = "Measure latency and bandwidth, beside the native driver if a GPU is local",
    .options = TARGET_OPTIONS
    "  --json         print JSON in place of a table\n"
    "  --rounds N     run each side N times, in turns (default: 3)\n"
    "  --size MIB     the size of the large copies (default: 256, or less on a slow link)\n",
    .run = run_bench,
};
