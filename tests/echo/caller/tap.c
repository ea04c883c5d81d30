// Reads the client's first lane behind the worker's back, to give the replayer real requests.
#include "caller/tap.h"

#include <stdlib.h>

#include "base/maps.h"
#include "caller/trial.h"
#include "wire/lane.h"

static struct ring_counters counters; // private, so that the client never sees this reader
static struct lane_end lane;
static FILE *requests;

static bool open_if_lane(const struct mapping *mapping, void *unused)
{
    static const struct patience patience;
    if (!strstr(mapping->path, "culvert-lane"))
        return true;
    lane.memory = (struct lane_memory *)mapping->start;
    lane.in = (struct ring){.counters = &counters,
                            .bytes = lane.memory->requests,
                            .capacity = sizeof lane.memory->requests,
                            .patience = &patience};
    return false;
}

void tap_requests(void)
{
    const char *path = getenv("ECHO_REQUESTS");
    if (!path)
        return;
    if (!requests) {
        requests = fopen(path, "w");
        maps_walk(open_if_lane, NULL);
    }
    CHECK(requests && lane.memory);
    beacon_raise(&counters.written, beacon_read(&lane.memory->request_counters.written));
    struct message message;
    for (message_init(&message); ring_has_bytes(&lane.in); message_release(&message)) {
        CHECK(lane_receive(&lane, &message, sizeof(struct request_header)));
        if (message.size <= TAPPED_BYTES_LIMIT)
            CHECK(fwrite(message.bytes, message.size, 1, requests) == 1);
    }
}
