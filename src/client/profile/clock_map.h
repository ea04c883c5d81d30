// Converts the readings of one clock to another's, from two moments at which both were read.
#pragma once
#include <stdbool.h>

#include "base/clock.h"

struct clock_pair {
    uint64_t from;
    uint64_t to;
};

struct clock_map {
    struct clock_pair latest;
    double rate;
};

// Pairs a reading of another clock with clock_ns(), by the quickest of the samples. The reading
// was taken during the call, so its middle is wrong by half of its length at most.
static inline bool clock_pair_measure(bool (*read)(uint64_t *reading), int samples,
                                      struct clock_pair *pair)
{
    int64_t shortest = INT64_MAX;
    for (int i = 0; i < samples; i++) {
        uint64_t reading;
        int64_t before = clock_ns();
        if (!read(&reading))
            return false;
        int64_t took = clock_ns() - before;
        if (took < shortest) {
            shortest = took;
            *pair = (struct clock_pair){reading, (uint64_t)(before + took / 2)};
        }
    }
    return true;
}

static inline struct clock_map clock_map_make(struct clock_pair first, struct clock_pair latest)
{
    int64_t span = (int64_t)(latest.from - first.from);
    return (struct clock_map){
        latest, span > 0 ? (double)(int64_t)(latest.to - first.to) / (double)span : 1};
}

static inline uint64_t clock_map_apply(struct clock_map map, uint64_t reading)
{
    double offset = (double)(int64_t)(reading - map.latest.from) * map.rate;
    return map.latest.to + (uint64_t)(int64_t)offset;
}
