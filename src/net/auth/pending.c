#include "net/auth/pending.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/numbers.h"

struct timeval time_until(int64_t deadline)
{
    int64_t left = (int64_t)sub_sat(deadline, clock_ns()) / NS_PER_US + 1;
    return (struct timeval){left / (NS_PER_S / NS_PER_US), left % (NS_PER_S / NS_PER_US)};
}

static void end(struct pending *pending, enum pending_end why)
{
    struct pending_table *table = pending->table;
    struct pending **link = &table->oldest;
    while (*link != pending)
        link = &(*link)->next;
    *link = pending->next;
    table->count--;
    event_free(pending->event);
    table->end(pending, why);
    free(pending);
}

static void serve(int socket, short events, void *record);

static void await(struct pending *pending)
{
    struct timeval left = time_until(pending->deadline);
    event_assign(pending->event, pending->table->loop, pending->socket, pending->events, serve,
                 pending);
    event_add(pending->event, &left);
}

static void serve(int socket, short events, void *record)
{
    (void)socket, (void)events;
    struct pending *pending = record;
    bool is_late = clock_ns() >= pending->deadline;
    event_del(pending->event);
    if (!pending->table->serve(record))
        end(pending, PENDING_DONE);
    else if (is_late && clock_ns() >= pending->deadline)
        end(pending, PENDING_EXPIRED);
    else
        await(pending);
}

static void make_room(const struct pending_table *table)
{
    struct pending *chosen = NULL;
    size_t most = 0;
    size_t unknown = 0;
    for (struct pending *at = table->oldest; table->count >= table->limit && at; at = at->next) {
        size_t same = 0;
        for (const struct pending *other = at; other && !at->is_known; other = other->next)
            same += other->source == at->source && !other->is_known;
        chosen = same > most ? at : chosen;
        most = max_u64(most, same);
        unknown += !at->is_known;
    }
    if (chosen && unknown >= table->limit)
        end(chosen, PENDING_DISPLACED);
}

void pending_add(struct pending_table *table, void *record, size_t size)
{
    make_room(table);
    struct pending *pending = malloc(size);
    struct event *event = pending ? event_new(table->loop, -1, 0, serve, NULL) : NULL;
    if (!event) {
        free(pending);
        table->end(record, PENDING_DISPLACED);
        return;
    }
    memcpy(pending, record, size);
    pending->table = table;
    pending->event = event;
    struct pending **link = &table->oldest;
    while (*link)
        link = &(*link)->next;
    *link = pending;
    table->count++;
    await(pending);
}

void pending_serve_all(struct pending_table *table)
{
    for (struct pending *next, *at = table->oldest; at; at = next) {
        next = at->next;
        serve(at->socket, 0, at);
    }
}

void pending_end_all(struct pending_table *table)
{
    for (struct pending *next, *at = table->oldest; at; at = next) {
        next = at->next;
        end(at, PENDING_DONE);
    }
}
