#include "client/profile/activity.h"

#include <stdlib.h>

#include "base/handle_map.h"
#include "base/log.h"
#include "client/profile/clock_map.h"
#include "client/rpc/call.h"

#define CLOCK_SAMPLES 4
#define DRIFT_LIMIT 500e-6 // NTP's; more than that is the noise of the samples

static struct clock_pair first_pair;
static struct handle_map names; // by their hash

// It is read within a round trip, so no record can seem to begin before its call, or to end after
// the wait for it.
static bool read_workers_clock(uint64_t *reading)
{
    return !rpc_cvActivityClock(reading);
}

bool activity_switch(bool is_on)
{
    struct problem problem = {""};
    if (!rpc_cvRecordActivity(is_on, problem.text, sizeof problem.text))
        return !is_on || clock_pair_measure(read_workers_clock, CLOCK_SAMPLES, &first_pair);
    if (*problem.text)
        log_once(LOG_WARN, "profiles will not show the GPU's work: %.*s", (int)sizeof problem.text,
                 problem.text);
    return false;
}

static const char *name_of(uint64_t hash, const char *sent)
{
    char *name = hash ? handle_map_get(&names, hash) : NULL;
    if (hash && !name && sent && (name = strdup(sent)) && !handle_map_put(&names, hash, name)) {
        free(name);
        name = NULL;
    }
    return name ? name : "unknown";
}

static bool read_record(struct reader *reader, struct clock_map clock, union activity *record)
{
    size_t size;
    const union activity *sent = take_sized_blob(reader, &size);
    if (size < sizeof sent->kind || size != activity_layout(sent->kind).size)
        return false;
    *record = (union activity){.kernel = {0}};
    memcpy(record, sent, size);
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        record->kernel.name = name_of((uintptr_t)record->kernel.name, take_string(reader));
        record->kernel.completed = record->kernel.queued = record->kernel.submitted = 0;
    }
    record->start = clock_map_apply(clock, record->start);
    record->end = clock_map_apply(clock, max_u64(record->end, sent->start));
    return !reader->failed;
}

static bool is_pageable_part(const union activity *record)
{
    return record->kind == CUPTI_ACTIVITY_KIND_MEMCPY &&
           record->copy.correlationId & CORRELATION_PAGEABLE;
}

// The GPU copied culvert's pinned buffers, but the program's memory is what a user wants to know.
static void pass_on(union activity record, void (*take)(const union activity *record))
{
    if (is_pageable_part(&record) && record.copy.srcKind == CUPTI_ACTIVITY_MEMORY_KIND_PINNED)
        record.copy.srcKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
    else if (is_pageable_part(&record) && record.copy.dstKind == CUPTI_ACTIVITY_MEMORY_KIND_PINNED)
        record.copy.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
    *activity_correlation(&record) &= ~CORRELATION_PAGEABLE;
    take(&record);
}

static void read_records(struct reader reader, struct clock_map clock,
                         void (*take)(const union activity *record))
{
    union activity whole = {.kind = CUPTI_ACTIVITY_KIND_INVALID};
    for (union activity record; reader.at < reader.end && read_record(&reader, clock, &record);) {
        if (!is_pageable_part(&record)) {
            pass_on(record, take);
        } else if (whole.kind && whole.copy.correlationId == record.copy.correlationId) {
            whole.copy.bytes += record.copy.bytes;
            whole.start = min_u64(whole.start, record.start);
            whole.end = max_u64(whole.end, record.end);
        } else {
            if (whole.kind)
                pass_on(whole, take);
            whole = record;
        }
    }
    if (whole.kind)
        pass_on(whole, take);
}

size_t activity_fetch(bool is_forced, void (*take)(const union activity *record))
{
    size_t size = 0;
    size_t dropped = 0;
    struct clock_pair now = {0};
    if (rpc_cvFlushActivity(is_forced, &size, &dropped) || !size || size > ACTIVITY_BYTES_LIMIT ||
        !clock_pair_measure(read_workers_clock, CLOCK_SAMPLES, &now))
        return dropped;
    struct clock_map clock = clock_map_make(first_pair, now);
    if (clock.rate < 1 - DRIFT_LIMIT || clock.rate > 1 + DRIFT_LIMIT)
        clock.rate = clock.rate < 1 ? 1 - DRIFT_LIMIT : 1 + DRIFT_LIMIT;
    uint8_t *bytes = malloc(size);
    if (bytes && !rpc_cvTakeActivity((char *)bytes, size))
        read_records((struct reader){bytes, bytes + size, false}, clock, take);
    free(bytes);
    return dropped;
}
