// What `culvert bench` and `culvert doctor` time.
#pragma once
#include <stddef.h>

#include "cli/doctor/gpu.h"

enum measure {
    FIRST_KERNEL,
    LAUNCH_IN_BURSTS,
    LAUNCH_SUSTAINED,
    LAUNCH_AND_SYNC,
    SMALL_DOWNLOAD,
    EVENT_RECORD,
    POINTER_QUERY,
    ALLOCATE_AND_FREE,
    PINNED_UPLOAD,
    PINNED_DOWNLOAD,
    PAGEABLE_UPLOAD,
    PAGEABLE_DOWNLOAD,
    MEASURE_COUNT
};

struct measurement {
    const char *library;
    size_t copy_bytes;
    struct gpu_facts facts;
    double seconds[MEASURE_COUNT]; // the median for one call
};

// Fills in a struct measurement. For child_call.
void measure_all(void *data);

struct link_measurement {
    const char *library;
    double copy_s; // about how long the largest copy each way may take
    struct gpu_facts facts;
    double round_trip_s;
    double upload_rate; // in bytes a second
    double download_rate;
};

// Fills in a struct link_measurement. For child_call.
void measure_link(void *data);

// Sorts the values.
double median_of(double *values, size_t count);
