// Converts the readings of one clock to another's, from two moments at which both were read.
#pragma once
#include <stdint.h>

struct clock_pair {
    uint64_t from;
    uint64_t to;
};

struct clock_map {
    struct clock_pair latest;
    double rate;
};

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
