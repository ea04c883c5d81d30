// Measures the relay and plain loopback, with both ends of each connection in this process.
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "os/thread.h"
#include "relay.h"

#define ROUND_LIMIT 2000
#define BLOCK_BYTES MIB

struct pair {
    int near;
    int far;
};

struct stream {
    struct pair ends;
    int64_t until;
    uint64_t received;
    pthread_t sender;
    pthread_t receiver;
};

static int far_listener;
static int relay_listener;
static struct endpoint relay_address;

static int opened(int socket)
{
    if (socket < 0)
        fail("cannot connect over loopback: %s", strerror(errno));
    send_at_once(socket);
    return socket;
}

static struct pair connect_pair(bool relayed)
{
    int near = opened(endpoint_connect(relayed ? &relay_address : &network.upstream));
    if (relayed)
        relay_take(opened(accept(relay_listener, NULL, NULL)));
    return (struct pair){near, opened(accept(far_listener, NULL, NULL))};
}

static void close_pair(struct pair pair)
{
    close(pair.near);
    close(pair.far);
}

// The receiver polls if there is a core for that, so its own wake-up is not counted.
static void pass_byte(int from, int to, int flags)
{
    char byte = 0;
    ssize_t moved = send(from, &byte, 1, MSG_NOSIGNAL);
    if (moved == 1)
        while ((moved = recv(to, &byte, 1, flags)) < 0 && errno == EAGAIN)
            sched_yield();
    if (moved != 1)
        fail("a connection over loopback broke");
}

static int by_value(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

static void measure_round_trip(const char *name, bool relayed, int64_t duration_ns)
{
    static int64_t times_ns[ROUND_LIMIT];
    struct pair pair = connect_pair(relayed);
    int flags = usable_cores() > 1 ? MSG_DONTWAIT : 0;
    size_t count = 0;
    int64_t until = clock_ns() + duration_ns;
    do {
        int64_t start = clock_ns();
        pass_byte(pair.near, pair.far, flags);
        pass_byte(pair.far, pair.near, flags);
        times_ns[count++] = clock_ns() - start;
    } while (count < ROUND_LIMIT && clock_ns() < until);
    close_pair(pair);
    qsort(times_ns, count, sizeof *times_ns, by_value);
    int64_t median = times_ns[count / 2];
    int64_t slow = times_ns[count * 9 / 10];
    printf("metric %s %.4f ms\n", name, (double)median / NS_PER_MS);
    printf("metric %s_p90 %.4f ms\n", name, (double)slow / NS_PER_MS);
}

static char *new_block(void)
{
    char *block = malloc(BLOCK_BYTES);
    if (!block)
        fail("out of memory");
    return memset(block, 1, BLOCK_BYTES);
}

static void *send_stream(void *argument)
{
    struct stream *stream = argument;
    char *block = new_block();
    while (send(stream->ends.near, block, BLOCK_BYTES, MSG_NOSIGNAL) > 0)
        continue;
    free(block);
    return NULL;
}

static void *receive_stream(void *argument)
{
    struct stream *stream = argument;
    char *block = new_block();
    ssize_t size;
    while ((size = recv(stream->ends.far, block, BLOCK_BYTES, 0)) > 0 && clock_ns() < stream->until)
        stream->received += size;
    shutdown(stream->ends.near, SHUT_RDWR);
    free(block);
    return NULL;
}

static void measure_rate(const char *name, bool relayed, unsigned count, int64_t duration_ns)
{
    static struct stream streams[CONNECTION_LIMIT];
    for (unsigned i = 0; i < count; i++)
        streams[i] = (struct stream){.ends = connect_pair(relayed)};
    int64_t until = clock_ns() + duration_ns + (relayed ? network.round_trip_ns / 2 : 0);
    for (struct stream *stream = streams; stream < streams + count; stream++) {
        stream->until = until;
        if (pthread_create(&stream->sender, NULL, send_stream, stream) != 0 ||
            pthread_create(&stream->receiver, NULL, receive_stream, stream) != 0)
            fail("cannot start a thread");
    }
    uint64_t received = 0;
    for (unsigned i = 0; i < count; i++) {
        pthread_join(streams[i].receiver, NULL);
        pthread_join(streams[i].sender, NULL);
        close_pair(streams[i].ends);
        received += streams[i].received;
    }
    printf("metric %s %.4g GB/s\n", name, (double)received / (double)duration_ns);
}

void relay_measure(unsigned streams, double seconds)
{
    int64_t duration_ns = (int64_t)(seconds * NS_PER_S);
    network.upstream = relay_address = endpoint_parse("127.0.0.1:0");
    far_listener = endpoint_listen(&network.upstream);
    relay_listener = endpoint_listen(&relay_address);
    measure_round_trip("plain_round_trip", false, duration_ns);
    measure_round_trip("relayed_round_trip", true, duration_ns);
    if (streams) {
        measure_rate("plain_stream", false, 1, duration_ns);
        measure_rate("relayed_streams", true, streams, duration_ns);
    }
}
