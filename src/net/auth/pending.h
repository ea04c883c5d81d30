// Connections that have yet to say who they are, or to take their answer. Each has a deadline, and
// a table has a limit, so that they cannot use up a server. Nothing here waits.
#pragma once
#include <event2/event.h>
#include <stdbool.h>

// The first member of its table's records.
struct pending {
    int socket;
    uint64_t source;  // as in struct peer
    int64_t deadline; // by clock_ns
    short events;     // what it waits for, in libevent's terms
    bool is_known;    // so it does not count against the limit, and is never displaced
    struct pending *next;
    struct pending_table *table;
    struct event *event;
};

enum pending_end {
    PENDING_DONE,
    PENDING_EXPIRED,
    PENDING_DISPLACED,
};

struct pending_table {
    size_t limit;
    bool (*serve)(void *record); // returns whether it stays, which it cannot past its deadline
    void (*end)(void *record, enum pending_end why); // closes its socket
    struct event_base *loop;
    struct pending *oldest;
    size_t count;
};

// Adds a copy of the record, which is ended at once if there is no memory. In a full table it
// displaces the oldest connection of the source that has the most, so a flood displaces only
// itself.
void pending_add(struct pending_table *table, void *record, size_t size);

// Serves all that are there, whether or not their sockets are ready.
void pending_serve_all(struct pending_table *table);

void pending_end_all(struct pending_table *table);

// For libevent's timers.
struct timeval time_until(int64_t deadline);
