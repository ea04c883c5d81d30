// Reads the client's first channel behind the worker's back, to give the replayer real requests.
#include "caller/tap.h"

#include <stdlib.h>

#include "caller/trial.h"
#include "os/maps.h"
#include "protocol/channel.h"

static struct ring_counters counters; // private, so that the client never sees this reader
static struct channel_end channel;
static FILE *requests;

static bool open_if_channel(const struct mapping *mapping, void *unused)
{
    static const struct wait_policy wait;
    if (!strstr(mapping->path, "culvert-channel"))
        return true;
    channel.memory = (struct channel_memory *)mapping->start;
    channel.in = (struct ring){.counters = &counters,
                               .bytes = channel.memory->requests,
                               .capacity = sizeof channel.memory->requests,
                               .wait = &wait};
    return false;
}

void tap_requests(void)
{
    const char *path = getenv("ECHO_REQUESTS");
    if (!path)
        return;
    if (!requests) {
        requests = fopen(path, "w");
        maps_walk(open_if_channel, NULL);
    }
    CHECK(requests && channel.memory);
    counter_raise(&counters.written, counter_read(&channel.memory->request_counters.written));
    struct message message;
    for (message_init(&message); ring_has_bytes(&channel.in); message_release(&message)) {
        CHECK(channel_receive(&channel, &message, sizeof(struct request_header)));
        if (message.size <= TAPPED_BYTES_LIMIT)
            CHECK(fwrite(message.bytes, message.size, 1, requests) == 1);
    }
}
