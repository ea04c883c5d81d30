// Each direction of a connection is a flow: a thread, and a queue of chunks that wait their time.
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "../tests/random.h"
#include "base/clock.h"
#include "base/log.h"
#include "os/thread.h"
#include "relay.h"

#define CHUNK_BYTES (256 * KIB)
#define SMALL_CHUNK_BYTES (32 * KIB)
#define PACKET_BYTES 1500
#define CAPPED_CHUNK_NS NS_PER_MS
#define CUTS_PER_CUT_OF_ALL 8

// A sleeper wakes up to 100 us late. So a few flows at a time poll through the last stretch before
// a small chunk is due. Bulk is not worth a core.
#define POLLED_NS (200 * NS_PER_US)
#define POLLER_LIMIT 2

struct chunk {
    struct chunk *next;
    int64_t due;
    size_t capacity;
    size_t size; // zero for the end of the stream
    size_t sent;
    char bytes[];
};

struct connection;

struct flow {
    struct connection *connection;
    int side; // reads this socket and writes the other
    struct chunk *first;
    struct chunk *last;
    struct chunk *spares;
    size_t held;       // the capacity of the queued chunks
    int64_t next_read; // under a cap
    bool read_to_end;
    bool finished;
    bool blocked;
    bool polling;
};

struct connection {
    int sockets[2];
    int alarm; // readable once `broken` is set
    atomic_bool broken;
    unsigned users; // under the lock
    uint64_t number;
    struct flow flows[2];
};

struct network network;
static _Atomic int64_t silent_until;
static atomic_int pollers;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards the rest
static struct connection *connections[CONNECTION_LIMIT];
static size_t connection_count;
static uint64_t connections_ever;
static int64_t wire_free_at[2];
static struct random chance;
static _Atomic uint64_t mean_bytes_between_cuts; // also read without the lock
static uint64_t bytes_to_next_cut;
static uint64_t cuts;

static int64_t later(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static void break_connection(struct connection *connection)
{
    connection->broken = true;
    eventfd_write(connection->alarm, 1);
}

static void cut_locked(bool all)
{
    struct connection *whole[CONNECTION_LIMIT];
    size_t count = 0;
    for (size_t i = 0; i < connection_count; i++)
        if (!connections[i]->broken)
            whole[count++] = connections[i];
    if (!count)
        return;
    if (all) {
        printf("cut %" PRIu64 ": all %zu connections\n", ++cuts, count);
        for (size_t i = 0; i < count; i++)
            break_connection(whole[i]);
        return;
    }
    struct connection *chosen = whole[random_below(&chance, count)];
    printf("cut %" PRIu64 ": connection %" PRIu64 "\n", ++cuts, chosen->number);
    break_connection(chosen);
}

void relay_cut(bool all)
{
    pthread_mutex_lock(&lock);
    cut_locked(all);
    pthread_mutex_unlock(&lock);
}

static void plan_next_cut(void)
{
    bytes_to_next_cut = 1 + random_below(&chance, 2 * mean_bytes_between_cuts);
}

void relay_cut_every(uint64_t bytes)
{
    pthread_mutex_lock(&lock);
    chance.state = network.seed;
    mean_bytes_between_cuts = bytes;
    if (bytes)
        plan_next_cut();
    pthread_mutex_unlock(&lock);
}

void relay_silence(int64_t duration_ns)
{
    silent_until = clock_ns() + duration_ns;
}

// Sends no byte past the next seeded cut, so that cuts fall inside messages.
static ssize_t send_towards_cut(int socket, const char *bytes, size_t size)
{
    pthread_mutex_lock(&lock);
    bool cutting = mean_bytes_between_cuts;
    size = cutting ? min_u64(size, bytes_to_next_cut) : size;
    ssize_t sent = send(socket, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (cutting && sent > 0 && !(bytes_to_next_cut -= sent)) {
        cut_locked(random_below(&chance, CUTS_PER_CUT_OF_ALL) == 0);
        plan_next_cut();
    }
    pthread_mutex_unlock(&lock);
    return sent;
}

static struct chunk *new_chunk(size_t capacity)
{
    struct chunk *chunk = malloc(sizeof *chunk + capacity);
    if (!chunk)
        fail("out of memory");
    *chunk = (struct chunk){.capacity = capacity};
    return chunk;
}

static void free_chunks(struct chunk *chunk)
{
    for (struct chunk *next; chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
}

// By the kernel's stamp, so that the time this thread took to wake is part of the delay.
static int64_t arrival_of(struct msghdr *message)
{
    int64_t now = clock_ns();
    struct cmsghdr *control = CMSG_FIRSTHDR(message);
    if (!control || control->cmsg_type != SCM_TIMESTAMPNS)
        return now;
    struct timespec stamp;
    struct timespec wall;
    memcpy(&stamp, CMSG_DATA(control), sizeof stamp);
    clock_gettime(CLOCK_REALTIME, &wall);
    int64_t age = (wall.tv_sec - stamp.tv_sec) * NS_PER_S + wall.tv_nsec - stamp.tv_nsec;
    return clock_ns() - later(age, 0);
}

// When the chunk's last byte is on the wire. Flows take turns, as each has few chunks in line.
static int64_t pass_cap(struct flow *flow, int64_t arrival, size_t size)
{
    if (!network.bytes_per_second)
        return arrival;
    pthread_mutex_lock(&lock);
    int64_t start = later(later(arrival, flow->next_read), wire_free_at[flow->side]);
    int64_t end = start + (int64_t)((double)size * NS_PER_S / network.bytes_per_second);
    wire_free_at[flow->side] = end;
    pthread_mutex_unlock(&lock);
    flow->next_read = end - CAPPED_CHUNK_NS;
    return end;
}

static size_t read_size(void)
{
    size_t capped = (size_t)(network.bytes_per_second * CAPPED_CHUNK_NS / NS_PER_S);
    return network.bytes_per_second ? min_u64(max_u64(capped, PACKET_BYTES), CHUNK_BYTES)
                                    : CHUNK_BYTES;
}

static void take_in(struct flow *flow)
{
    if (!flow->spares)
        flow->spares = new_chunk(CHUNK_BYTES);
    struct chunk *chunk = flow->spares;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct timespec))];
    struct msghdr message = {.msg_iov = &(struct iovec){chunk->bytes, read_size()},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    ssize_t size = recvmsg(flow->connection->sockets[flow->side], &message, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN)
        return;
    if (size < 0) {
        size = 0; // what came before a reset is still delivered
        message.msg_controllen = 0;
    }
    if ((size_t)size <= SMALL_CHUNK_BYTES) {
        chunk = new_chunk(size);
        memcpy(chunk->bytes, flow->spares->bytes, size);
    } else {
        flow->spares = chunk->next;
    }
    chunk->next = NULL;
    chunk->size = size;
    chunk->sent = 0;
    chunk->due = pass_cap(flow, arrival_of(&message), size) + network.round_trip_ns / 2;
    *(flow->first ? &flow->last->next : &flow->first) = chunk;
    flow->last = chunk;
    flow->held += sizeof *chunk + chunk->capacity;
    flow->read_to_end = size == 0;
}

static void deliver(struct flow *flow)
{
    int socket = flow->connection->sockets[!flow->side];
    struct chunk *chunk = flow->first;
    if (!chunk->size) {
        shutdown(socket, SHUT_WR);
        flow->finished = true;
        return;
    }
    const char *rest = chunk->bytes + chunk->sent;
    size_t size = chunk->size - chunk->sent;
    ssize_t sent = mean_bytes_between_cuts ? send_towards_cut(socket, rest, size)
                                           : send(socket, rest, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    flow->blocked = sent < 0 && errno == EAGAIN;
    flow->finished = sent < 0 && !flow->blocked; // the other flow meets the same end, and tells
    if (sent < 0 || (chunk->sent += sent) < chunk->size)
        return;
    flow->first = chunk->next;
    flow->held -= sizeof *chunk + chunk->capacity;
    if (chunk->capacity == CHUNK_BYTES) {
        chunk->next = flow->spares;
        flow->spares = chunk;
    } else {
        free(chunk);
    }
}

static void set_polling(struct flow *flow, bool wanted)
{
    if (wanted == flow->polling)
        return;
    flow->polling = wanted && atomic_fetch_add(&pollers, 1) < POLLER_LIMIT;
    if (!flow->polling)
        atomic_fetch_sub(&pollers, 1);
}

// When the flow must look at its first chunk again.
static int64_t wake_time(struct flow *flow, int64_t now)
{
    const struct chunk *first = flow->blocked ? NULL : flow->first;
    bool exact = first && first->size <= SMALL_CHUNK_BYTES && first->due > flow->next_read;
    bool near = exact && first->due - now <= POLLED_NS;
    set_polling(flow, near);
    if (!first)
        return NEVER;
    return flow->polling ? now : first->due - (exact && !near ? POLLED_NS : 0);
}

static void advance(struct flow *flow)
{
    const struct connection *connection = flow->connection;
    int64_t now = clock_ns();
    int64_t wake = silent_until;
    bool silent = now < wake;
    bool reading = !silent && !flow->read_to_end && flow->held < IN_FLIGHT_LIMIT;
    if (silent) {
        set_polling(flow, false);
        wake = (int64_t)min_u64(wake, now + 10 * NS_PER_MS); // it may be called off
    } else {
        wake = wake_time(flow, now);
    }
    if (reading && now < flow->next_read) {
        reading = false;
        wake = (int64_t)min_u64(wake, flow->next_read);
    }

    struct pollfd events[] = {
        {reading ? connection->sockets[flow->side] : -1, POLLIN, 0},
        {flow->blocked && !silent ? connection->sockets[!flow->side] : -1, POLLOUT, 0},
        {connection->alarm, POLLIN, 0},
    };
    int64_t wait = later(wake - now, 0);
    struct timespec timeout = {wait / NS_PER_S, wait % NS_PER_S};
    ppoll(events, COUNT_OF(events), wake == NEVER ? NULL : &timeout, NULL);

    if (events[0].revents)
        take_in(flow);
    if (events[1].revents)
        flow->blocked = false;
    while (flow->first && !flow->blocked && !flow->finished && !connection->broken &&
           clock_ns() >= later(flow->first->due, silent_until))
        deliver(flow);
}

static void leave(struct connection *connection)
{
    pthread_mutex_lock(&lock);
    bool last = --connection->users == 0;
    for (size_t i = 0; last && i < connection_count; i++)
        if (connections[i] == connection)
            connections[i] = connections[--connection_count];
    pthread_mutex_unlock(&lock);
    if (!last)
        return;
    struct linger reset = {.l_onoff = connection->broken};
    for (int side = 0; side < 2; side++) {
        setsockopt(connection->sockets[side], SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
        close(connection->sockets[side]);
    }
    close(connection->alarm);
    free(connection);
}

static void *run_flow(void *argument)
{
    struct flow *flow = argument;
    prctl(PR_SET_TIMERSLACK, 1);
    thread_wake_promptly();
    while (!flow->finished && !flow->connection->broken)
        advance(flow);
    set_polling(flow, false);
    free_chunks(flow->first);
    free_chunks(flow->spares);
    leave(flow->connection);
    return NULL;
}

static void *run_connection(void *argument)
{
    struct connection *connection = argument;
    connection->sockets[1] = endpoint_connect(&network.upstream);
    for (int side = 0; side < 2; side++) {
        connection->flows[side] = (struct flow){.connection = connection, .side = side};
        send_at_once(connection->sockets[side]);
        setsockopt(connection->sockets[side], SOL_SOCKET, SO_TIMESTAMPNS, &(int){1}, sizeof(int));
    }
    if (connection->sockets[1] < 0)
        break_connection(connection);
    if (!thread_start("relay back", run_flow, &connection->flows[1]))
        fail("cannot start a thread");
    return run_flow(&connection->flows[0]);
}

void relay_take(int socket)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection || (connection->alarm = eventfd(0, 0)) < 0)
        fail("cannot take a connection: %s", strerror(errno));
    connection->sockets[0] = socket;
    connection->users = 2;
    pthread_mutex_lock(&lock);
    bool room = connection_count < CONNECTION_LIMIT;
    if (room) {
        connection->number = ++connections_ever;
        connections[connection_count++] = connection;
    }
    pthread_mutex_unlock(&lock);
    if (!room) {
        log_warn("relay: refused a connection, since %d are open", CONNECTION_LIMIT);
        close(connection->alarm);
        close(socket);
        free(connection);
    } else if (!thread_start("relay forth", run_connection, connection)) {
        fail("cannot start a thread");
    }
}
