#include "worker/core/span_set.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"

static void insert(struct range_index *set, struct span span)
{
    struct span *kept = malloc(sizeof *kept);
    if (kept)
        *kept = span;
    if (!kept || !range_index_add(set, kept)) {
        log_error("a worker is ending: there is no memory to record an address");
        _exit(EXIT_FAILURE);
    }
}

static struct span take(struct range_index *set, struct span *kept)
{
    struct span span = *kept;
    range_index_remove(set, kept);
    free(kept);
    return span;
}

void spans_add(struct range_index *set, struct span span)
{
    if (!span.size)
        return;
    for (struct span *at;
         (at = range_index_first(set, max_u64(span.start, 1) - 1, span_end(span) + 1));)
        span = span_union(span, take(set, at));
    insert(set, span);
}

void spans_remove(struct range_index *set, struct span span)
{
    for (struct span *at; span.size && (at = range_index_first(set, span.start, span_end(span)));) {
        struct span cut = take(set, at);
        if (cut.start < span.start)
            insert(set, span_between(cut.start, span.start));
        if (span_end(cut) > span_end(span))
            insert(set, span_between(span_end(span), span_end(cut)));
    }
}

bool spans_cover(const struct range_index *set, struct span span)
{
    const struct span *at = range_index_first(set, span.start, span.start + 1);
    return at && span_covers(*at, span);
}

uint64_t spans_bytes_in(const struct range_index *set, struct span span)
{
    uint64_t bytes = 0;
    for (const struct span *at;
         span.size && (at = range_index_first(set, span.start, span_end(span)));) {
        struct span part = span_intersection(*at, span);
        bytes += part.size;
        span = span_after(span, part);
    }
    return bytes;
}
