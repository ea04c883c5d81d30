#include "manager/gateways.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "access/crowd.h"
#include "base/log.h"
#include "manager/workers.h"
#include "wire/socket.h"

struct arrival {
    struct idle_worker gateway;
    struct peer peer;
    const char *entrance;
    int64_t deadline;
    bool is_known; // so `origin` has come
    struct origin origin;
};

static struct arrival arrivals[ARRIVAL_LIMIT]; // the oldest first
static size_t arrival_count;
static struct handover handover;
static int64_t patience_ns;
static void (*admit_client)(int socket, const struct hello *hello, const struct origin *origin);

void gateways_open(const struct session_terms *terms,
                   void (*admit)(int socket, const struct hello *hello,
                                 const struct origin *origin))
{
    handover.terms = *terms;
    admit_client = admit;
    // A gateway keeps its own time, so this catches only one that is stuck.
    patience_ns = 2 * greeting_timeout_ns() + 10 * NS_PER_S;
}

static void forget(size_t index)
{
    close(arrivals[index].gateway.channel);
    arrival_count--;
    memmove(&arrivals[index], &arrivals[index + 1], (arrival_count - index) * sizeof *arrivals);
}

static void drop(size_t index)
{
    worker_kill(arrivals[index].gateway.pid);
    forget(index);
}

void gateways_close(void)
{
    while (arrival_count)
        drop(arrival_count - 1);
}

static bool make_room(void)
{
    uint64_t sources[ARRIVAL_LIMIT];
    size_t places[ARRIVAL_LIMIT];
    size_t strangers = 0;
    for (size_t i = 0; i < arrival_count; i++) {
        if (!arrivals[i].is_known) {
            sources[strangers] = arrivals[i].peer.source;
            places[strangers++] = i;
        }
    }
    if (strangers < STRANGER_LIMIT && arrival_count < ARRIVAL_LIMIT)
        return true;
    if (!strangers)
        return false;
    size_t pick = places[crowd_pick(sources, strangers)];
    log_once(LOG_WARN, "dropping connections such as that of %s: too many are unidentified",
             arrivals[pick].peer.text);
    drop(pick);
    return true;
}

static void start_session(int socket, const struct preface *preface, const struct peer *peer,
                          const char *entrance)
{
    struct arrival arrival = {
        .peer = *peer, .entrance = entrance, .deadline = clock_ns() + patience_ns};
    char problem[512] = "too many clients are arriving; try again";
    if (!make_room() || !gateway_start(&arrival.gateway, problem, sizeof problem)) {
        log_warn("refused %s: %s", peer->text, problem);
        stream_refuse(socket, OUTCOME_TRY_AGAIN, "it cannot start a gateway; see the server's log");
        return;
    }
    handover.preface = *preface;
    handover.peer = *peer;
    fcntl(arrival.gateway.channel, F_SETFL, O_NONBLOCK);
    socket_send(arrival.gateway.channel, &handover, sizeof handover, socket);
    arrivals[arrival_count++] = arrival;
}

void gateways_route(int socket, const struct preface *preface, const struct peer *peer,
                    const char *entrance)
{
    if (!(preface->flags & PREFACE_JOINS)) {
        start_session(socket, preface, peer, entrance);
        return;
    }
    int error = door_pass(preface, socket);
    if (error == ECONNREFUSED) {
        log_info("refused %s: its session has ended", peer->text);
        stream_refuse(socket, OUTCOME_FINAL, "the server no longer has the session; see its log");
    } else if (error) {
        stream_refuse(socket, OUTCOME_TRY_AGAIN, "it cannot reach the session: %s; try again",
                      strerror(error));
    }
}

void gateways_watch(struct watch *watch)
{
    for (size_t i = 0; i < arrival_count; i++)
        watch_descriptor(watch, arrivals[i].gateway.channel);
    if (arrival_count)
        watch_until(watch, arrivals[0].deadline);
}

// Each record comes in one piece. Returns whether more is to come.
static bool hear(struct arrival *arrival)
{
    struct origin *origin = &arrival->origin;
    if (!arrival->is_known) {
        if (!socket_receive(arrival->gateway.channel, origin, sizeof *origin, NULL))
            return errno == EAGAIN;
        origin->tenant[sizeof origin->tenant - 1] = '\0';
        origin->token_id[sizeof origin->token_id - 1] = '\0';
        memcpy(origin->address, arrival->peer.text, sizeof origin->address);
        snprintf(origin->entrance, sizeof origin->entrance, "%s", arrival->entrance);
        arrival->is_known = true;
        worker_note_origin(arrival->gateway.pid, origin);
        return true;
    }
    struct hello hello;
    int socket;
    bool whole = socket_receive(arrival->gateway.channel, &hello, sizeof hello, &socket);
    if (socket < 0)
        return !whole && errno == EAGAIN;
    if (whole && hello_is_valid(&hello))
        admit_client(socket, &hello, origin);
    close(socket);
    return false;
}

void gateways_serve(const struct watch *watch)
{
    for (size_t i = 0; i < arrival_count;) {
        struct arrival *arrival = &arrivals[i];
        if (watch_fired(watch, arrival->gateway.channel) && !hear(arrival)) {
            forget(i);
        } else if (clock_ns() >= arrival->deadline) {
            log_warn("refused %s: it fell silent before it had sent a hello", arrival->peer.text);
            drop(i);
        } else {
            i++;
        }
    }
}
