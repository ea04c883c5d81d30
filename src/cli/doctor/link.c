#include "cli/doctor/link.h"

#include <stdio.h>

#include "base/numbers.h"
#include "cli/doctor/findings.h"
#include "cli/doctor/measures.h"
#include "protocol/install.h"

#define TIMEOUT_S 120
#define COPY_S 1.0
#define WAITS_PER_TOKEN 2 // in PyTorch: for the upload of the input, and for the result
#define SLOW_ROUND_TRIP_S 0.005
#define SLOW_GIB_S 60
#define BATCH_MIB 16

struct text {
    char of[40];
};

static struct text duration(double seconds)
{
    struct text text;
    if (seconds < 0.9995)
        snprintf(text.of, sizeof text.of, "%.3g ms", seconds * 1e3);
    else if (seconds < 120)
        snprintf(text.of, sizeof text.of, "%.3g s", seconds);
    else
        snprintf(text.of, sizeof text.of, "%.0f minutes", seconds / 60);
    return text;
}

static struct text rate(double bytes_a_second)
{
    struct text text;
    if (bytes_a_second < 999.5e6)
        snprintf(text.of, sizeof text.of, "%.3g MB/s", bytes_a_second / 1e6);
    else
        snprintf(text.of, sizeof text.of, "%.3g GB/s", bytes_a_second / 1e9);
    return text;
}

static void report_latency(double round_trip_s)
{
    double token_s = WAITS_PER_TOKEN * round_trip_s;
    found_ok_unless(
        round_trip_s > SLOW_ROUND_TRIP_S, "latency",
        "use a nearer server, or wait less often; `culvert run --stats` counts the waits",
        "%s for a round trip, paid each time that a program waits for the GPU",
        duration(round_trip_s).of);
    found_detail("a training step that reads its loss takes up to %s longer",
                 duration(round_trip_s).of);
    found_detail("a decoded token, which waits twice, takes up to %s longer", duration(token_s).of);
}

static void report_bandwidth(double up, double down)
{
    found_ok_unless((double)GIB / up > SLOW_GIB_S || (double)GIB / down > SLOW_GIB_S, "bandwidth",
                    "use a faster network, or keep the model and the data on the GPU",
                    "%s to the GPU and %s back, for bytes that do not compress", rate(up).of,
                    rate(down).of);
    found_detail("a model of 1 GiB takes %s to upload, and %s to save",
                 duration((double)GIB / up).of, duration((double)GIB / down).of);
    found_detail("a step that uploads a batch of %d MiB takes at least %s", BATCH_MIB,
                 duration((double)(BATCH_MIB * MIB) / up).of);
}

void check_link(void)
{
    char library[PATH_MAX];
    install_path(CLIENT_FOLDER "/" DRIVER_SONAME, library);
    struct link_measurement link = {.library = library, .copy_s = COPY_S};
    child_call(measure_link, &link, sizeof link, TIMEOUT_S, link.facts.problem);
    if (link.facts.problem[0]) {
        found_failure(
            "link", "check the network and the free memory at both ends, and see the server's log",
            "could not be measured: %s", link.facts.problem);
        return;
    }
    report_latency(link.round_trip_s);
    report_bandwidth(link.upload_rate, link.download_rate);
}
