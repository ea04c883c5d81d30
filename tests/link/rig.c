#include "rig.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define WIRE_LIMIT 4096

struct rig rig;

struct wire {
    int sockets[2];
    unsigned subflow;
    atomic_bool silent;
    bool ends_in_silence, late;
    _Atomic int64_t bytes_left; // until its fate
    struct transport *unadopted;
};

struct end {
    struct transport transport;
    struct transport *plain;
    struct wire *wire;
    struct random random;
    size_t refused_size;
    uint64_t refused_hash;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards these, and adoption by rig.far
static struct wire wires[WIRE_LIMIT], *latest[LINK_SUBFLOW_LIMIT];
static size_t wire_count;
static struct random fates;
static bool far_is_open;

static size_t chop(struct end *end, size_t size)
{
    if (!rig.choppy || random_below(&end->random, 2))
        return size;
    return min_u64(size, random_size(&end->random, 18));
}

static ssize_t faulty_read(struct transport *transport, void *bytes, size_t size)
{
    struct end *end = (struct end *)transport;
    if (end->wire->late && transport->socket == end->wire->sockets[0])
        return -1;
    return end->plain->read(end->plain, bytes, chop(end, size));
}

static ssize_t write_until_fate(struct end *end, const void *bytes, size_t size)
{
    struct wire *wire = end->wire;
    if (wire->silent)
        return size;
    int64_t left = wire->bytes_left;
    ssize_t moved = end->plain->write(end->plain, bytes, min_u64(size, left > 0 ? left : 0));
    if (moved < 0 || atomic_fetch_sub(&wire->bytes_left, moved) > moved)
        return moved;
    if (wire->ends_in_silence) {
        wire->silent = true;
        return size;
    }
    shutdown(end->transport.socket, SHUT_RDWR);
    return -1; // although some bytes went out
}

static ssize_t faulty_write(struct transport *transport, const void *bytes, size_t size)
{
    struct end *end = (struct end *)transport;
    // As TLS demands.
    EXPECT(size && size >= end->refused_size);
    EXPECT(hash_bytes(0, bytes, min_u64(end->refused_size, 64)) == end->refused_hash);
    size_t chopped = end->wire->late ? size : chop(end, size);
    ssize_t moved = chopped ? write_until_fate(end, bytes, chopped) : 0;
    end->refused_size = moved ? 0 : size;
    end->refused_hash = hash_bytes(0, bytes, min_u64(end->refused_size, 64));
    if (moved > 0) {
        rig.writes[end->wire->subflow]++;
        rig.bytes[end->wire->subflow] += moved;
        if (end->wire->subflow && rig.ns_per_byte)
            usleep(moved * rig.ns_per_byte / NS_PER_US);
    }
    return moved;
}

static void faulty_close(struct transport *transport)
{
    struct end *end = (struct end *)transport;
    if (!end->wire->silent && !end->wire->late)
        shutdown(transport->socket, SHUT_RDWR);
    end->plain->close(end->plain);
    free(end);
}

static struct transport *make_end(struct wire *wire, int side)
{
    struct end *end = malloc(sizeof *end);
    EXPECT(end);
    *end = (struct end){.transport = {wire->sockets[side], faulty_read, faulty_write, faulty_close},
                        .plain = transport_plain(dup(wire->sockets[side])),
                        .wire = wire,
                        .random = {random_word(&fates)}};
    return &end->transport;
}

static bool draw(atomic_int *count, unsigned one_in)
{
    return *count > 0 && !random_below(&fates, one_in) && (*count)--;
}

static struct wire *make_wire(unsigned subflow)
{
    EXPECT(wire_count < WIRE_LIMIT);
    struct wire *wire = latest[subflow] = &wires[wire_count++];
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, wire->sockets) == 0);
    wire->subflow = subflow;
    wire->late = wire_count > 1 && draw(&rig.latecomers, 8);
    wire->ends_in_silence = !wire->late && draw(&rig.silences, 8);
    bool doomed = !wire->late && (wire->ends_in_silence || draw(&rig.cuts, 1));
    wire->bytes_left = doomed ? (int64_t)random_size(&fates, 22) : INT64_MAX;
    // A long run of failed greetings would be one outage, and could outlast the grace.
    if (doomed && (wire->ends_in_silence || random_below(&fates, 2)))
        wire->bytes_left += 2 * sizeof(struct greeting) + 1;
    return wire;
}

static struct transport *dial(unsigned subflow, char problem[LINK_PROBLEM_BYTES], bool *final)
{
    struct transport *transport = NULL;
    rig.dials[subflow]++;
    pthread_mutex_lock(&lock);
    *final = rig.refused;
    if (*final || !far_is_open || rig.unreachable || (subflow && rig.bulk_unreachable)) {
        snprintf(problem, LINK_PROBLEM_BYTES, *final ? "no such session" : "no route");
    } else {
        struct wire *wire = make_wire(subflow);
        transport = make_end(wire, 0);
        if (wire->late)
            wire->unadopted = make_end(wire, 1);
        else
            link_adopt(rig.far, subflow, make_end(wire, 1));
    }
    pthread_mutex_unlock(&lock);
    return transport;
}

void rig_start_unequal(struct link_options near, struct link_options far)
{
    fates.state = random_word(&dice);
    struct wire *wire = make_wire(0);
    near.dial = dial;
    rig.far = link_start(make_end(wire, 1), &far);
    rig.near = link_start(make_end(wire, 0), &near);
    far_is_open = true;
    EXPECT(rig.near && rig.far);
}

void rig_start(int64_t grace_ns, unsigned bulk_subflows)
{
    struct link_options options = {.grace_ns = grace_ns, .bulk_subflows = bulk_subflows};
    rig_start_unequal(options, options);
}

void rig_adopt_late(void)
{
    pthread_mutex_lock(&lock);
    for (struct wire *wire = wires; wire < wires + wire_count && far_is_open; wire++) {
        if (wire->unadopted)
            link_adopt(rig.far, wire->subflow, wire->unadopted);
        wire->unadopted = NULL;
    }
    pthread_mutex_unlock(&lock);
}

void rig_silence(unsigned subflow)
{
    pthread_mutex_lock(&lock);
    latest[subflow]->silent = true;
    pthread_mutex_unlock(&lock);
}

void rig_cut(unsigned subflow)
{
    pthread_mutex_lock(&lock);
    shutdown(latest[subflow]->sockets[0], SHUT_RDWR);
    pthread_mutex_unlock(&lock);
}

void rig_step(void)
{
    if (rig.near)
        link_advance(rig.near, NULL, 0, 100 * NS_PER_US);
    if (rig.far)
        link_advance(rig.far, NULL, 0, 100 * NS_PER_US);
}

void rig_run_for(int64_t ns)
{
    int64_t deadline = clock_ns() + ns;
    RUN_UNTIL(clock_ns() >= deadline);
}

static atomic_bool closed;

static void *close_end(void *link)
{
    link_close(link);
    closed = true;
    return NULL;
}

void rig_close(struct link **end)
{
    rig_adopt_late();
    pthread_mutex_lock(&lock);
    struct link *link = *end;
    *end = NULL;
    far_is_open = rig.far;
    pthread_mutex_unlock(&lock);
    pthread_t closer;
    closed = false;
    EXPECT(pthread_create(&closer, NULL, close_end, link) == 0);
    RUN_UNTIL(closed);
    pthread_join(closer, NULL);
}

void rig_stop(void)
{
    if (rig.near)
        rig_close(&rig.near);
    if (rig.far)
        rig_close(&rig.far);
}

void send_text(struct link *link, const char *text)
{
    size_t size = strlen(text) + 1;
    memcpy(link_compose(link, size), text, size);
    link_commit(link, size);
}

void await_text(struct link *link, const char *text)
{
    size_t size;
    const char *message;
    while (!(message = link_peek(link, &size))) {
        EXPECT(!link_failure(link));
        rig_step();
    }
    EXPECT(size == strlen(text) + 1 && memcmp(message, text, size) == 0);
    link_consume(link);
}

bool failed_with(const struct link *link, const char *text)
{
    return link_failure(link) && strstr(link_failure(link), text);
}
