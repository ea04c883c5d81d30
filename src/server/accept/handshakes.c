#include "server/accept/handshakes.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "net/auth/pending.h"
#include "protocol/roster.h"
#include "server/accept/admission.h"
#include "server/accept/gateways.h"
#include "server/state/loop.h"

#define ACCEPT_PAUSE_US 100000
#define HANDSHAKE_LIMIT 256
#define PEER_PIDFD 77 // SO_PEERPIDFD, which older headers lack

struct handshake {
    struct pending pending;
    const struct listener *listener;
    struct peer peer;
    size_t received;
    union {
        struct preamble preamble;
        struct hello hello;
        struct preface preface;
    };
};

static struct event *accepting[LISTENER_LIMIT];
static struct event *pause_timer;
static int64_t timeout_ns;
static int spare_descriptor = -1; // given up to tell a client that there are no others

static bool stream_version_is_ours(const struct handshake *handshake)
{
    uint32_t version = handshake->preamble.version;
    if (version == STREAM_VERSION || handshake->preface.flags & PREFACE_JOINS) // an older session
        return true;
    log_warn("refused %s: it speaks stream version %u; this server speaks version %u",
             handshake->peer.text, version, STREAM_VERSION);
    stream_refuse(handshake->pending.socket, OUTCOME_FINAL,
                  "the server speaks stream version %u and the client version %u; use the same "
                  "release of culvert on both sides",
                  STREAM_VERSION, version);
    return false;
}

static bool preamble_is_ours(const struct handshake *handshake)
{
    const struct preamble *preamble = &handshake->preamble;
    if (preamble->magic == STREAM_MAGIC)
        return true;
    if (preamble->magic != PROTOCOL_MAGIC) {
        log_info("refused a connection that is not from a culvert client");
        greeting_refuse(handshake->pending.socket,
                        "this is a culvert server; use culvert's client library");
        return false;
    }
    if (handshake->listener->address.scheme != SCHEME_UNIX) {
        log_warn("refused %s: it took %s for a Unix socket", handshake->peer.text,
                 handshake->listener->address.text);
        greeting_refuse(handshake->pending.socket,
                        "the socket leads to a network port; name that port, with "
                        "its scheme, or forward the server's Unix socket");
        return false;
    }
    if (preamble->version != PROTOCOL_VERSION) {
        log_warn("refused a client that speaks protocol version %u; this server speaks version %u",
                 preamble->version, PROTOCOL_VERSION);
        greeting_refuse(handshake->pending.socket,
                        "the server speaks protocol version %u and the client version %u; use the "
                        "same release of culvert on both sides",
                        PROTOCOL_VERSION, preamble->version);
        return false;
    }
    return true;
}

static const char *entrance_of(const struct listener *listener)
{
    return listener->address.scheme == SCHEME_UNIX ? listener->address.place.sun_path : "";
}

static void take_hello(struct handshake *handshake)
{
    if (!hello_is_valid(&handshake->hello)) {
        log_warn("refused a client whose hello is malformed");
        greeting_refuse(handshake->pending.socket,
                        "the client's hello is malformed; use the same release of "
                        "culvert on both sides");
        return;
    }
    struct origin origin = {.pid = peer_process(handshake->pending.socket),
                            .uid = handshake->peer.user,
                            .container = handshake->peer.container};
    snprintf(origin.tenant, sizeof origin.tenant, LOCAL_TENANT_FORMAT, origin.uid);
    memcpy(origin.entrance, entrance_of(handshake->listener),
           strlen(entrance_of(handshake->listener)));
    admit(handshake->pending.socket, &handshake->hello, &origin);
}

static void take_preface(const struct handshake *handshake)
{
    uint32_t flags = handshake->preface.flags;
    if (flags & ~(uint32_t)(PREFACE_TLS | (flags & PREFACE_JOINS ? PREFACE_JOINS : PREFACE_ASKS))) {
        log_warn("refused %s: its preface is malformed", handshake->peer.text);
        stream_refuse(handshake->pending.socket, OUTCOME_FINAL,
                      "the client's preface is malformed; use the same release of culvert on both "
                      "sides");
    } else if (!(flags & PREFACE_TLS) && !handshake->listener->takes_clear) {
        log_warn("refused %s: it came to %s without TLS", handshake->peer.text,
                 handshake->listener->address.text);
        stream_refuse(handshake->pending.socket, OUTCOME_FINAL, "it takes only TLS there; %s",
                      handshake->listener->address.scheme == SCHEME_TLS
                          ? "write the address as tls://HOST:PORT"
                          : "leave out --insecure and CULVERT_INSECURE");
    } else {
        gateways_route(handshake->pending.socket, &handshake->preface, &handshake->peer,
                       entrance_of(handshake->listener));
    }
}

// What follows a preface is the gateway's to read.
static size_t bytes_expected(const struct handshake *handshake)
{
    if (handshake->received < sizeof handshake->preamble)
        return sizeof handshake->preamble;
    return handshake->preamble.magic == STREAM_MAGIC ? sizeof handshake->preface
                                                     : sizeof handshake->hello;
}

// Returns whether more is to come.
static bool hear(void *record)
{
    struct handshake *handshake = record;
    while (handshake->received < bytes_expected(handshake)) {
        ssize_t got =
            recv(handshake->pending.socket, (char *)&handshake->hello + handshake->received,
                 bytes_expected(handshake) - handshake->received, MSG_DONTWAIT);
        if (got <= 0)
            return got < 0 && (errno == EAGAIN || errno == EINTR);
        handshake->received += (size_t)got;
        if (handshake->received == sizeof handshake->preamble && !preamble_is_ours(handshake))
            return false;
    }
    if (handshake->preamble.magic == STREAM_MAGIC && stream_version_is_ours(handshake))
        take_preface(handshake);
    else if (handshake->preamble.magic != STREAM_MAGIC)
        take_hello(handshake);
    return false;
}

static void end(void *record, enum pending_end why)
{
    const struct handshake *handshake = record;
    double seconds = (double)timeout_ns / NS_PER_S;
    if (why == PENDING_EXPIRED) {
        log_warn("refused %s: it was silent for %g s", handshake->peer.text, seconds);
        greeting_refuse(handshake->pending.socket, "no hello came within %g s; try again", seconds);
    } else if (why == PENDING_DISPLACED) {
        greeting_refuse(handshake->pending.socket, "too many connections are waiting; try again");
    }
    close(handshake->pending.socket);
}

static struct pending_table handshakes = {HANDSHAKE_LIMIT, hear, .end = end};

static void keep_spare(void)
{
    if (spare_descriptor < 0)
        spare_descriptor = open("/dev/null", O_RDONLY | O_CLOEXEC);
}

static bool refuse_with_spare(int listening_socket)
{
    if (spare_descriptor < 0)
        return false;
    close(spare_descriptor);
    spare_descriptor = -1;
    int socket = accept4(listening_socket, NULL, NULL, SOCK_CLOEXEC);
    if (socket >= 0) {
        log_once(LOG_WARN, "refusing clients: no file descriptors are left; raise `ulimit -n`");
        greeting_refuse(socket, "the server has no file descriptors left; raise its `ulimit -n`");
        close(socket);
    }
    keep_spare();
    return socket >= 0;
}

// Once the peer has ended, another process may have its id. Linux tells that since 6.5.
static uint64_t container_of(int socket)
{
    uint64_t container = process_container(peer_process(socket));
    struct pollfd peer = {-1, POLLIN, 0};
    bool has_ended =
        getsockopt(socket, SOL_SOCKET, PEER_PIDFD, &peer.fd, &(socklen_t){sizeof peer.fd}) == 0
            ? poll(&peer, 1, 0) != 0
            : errno != ENOPROTOOPT;
    if (peer.fd >= 0)
        close(peer.fd);
    return has_ended ? process_container(0) : container;
}

static void accept_one(int listening_socket, short events, void *listener)
{
    (void)events;
    keep_spare();
    int socket = accept4(listening_socket, NULL, NULL, SOCK_CLOEXEC);
    if (socket >= 0) {
        struct peer peer = peer_of(socket);
        peer.container = peer.user == UNKNOWN_USER ? 0 : container_of(socket);
        struct handshake handshake = {
            {socket, peer.source, clock_ns() + timeout_ns, .events = EV_READ},
            listener,
            .peer = peer};
        pending_add(&handshakes, &handshake, sizeof handshake);
        return;
    }
    if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED ||
        ((errno == EMFILE || errno == ENFILE) && refuse_with_spare(listening_socket)))
        return;
    // The connection stays queued, so watching the socket again at once would spin.
    log_once(LOG_WARN, "cannot accept clients for now: %s", strerror(errno));
    for (size_t i = 0; i < LISTENER_LIMIT && accepting[i]; i++)
        event_del(accepting[i]);
    evtimer_add(pause_timer, &(struct timeval){.tv_usec = ACCEPT_PAUSE_US});
}

static void accept_again(int descriptor, short events, void *unused)
{
    (void)descriptor, (void)events, (void)unused;
    for (size_t i = 0; i < LISTENER_LIMIT && accepting[i]; i++)
        event_add(accepting[i], NULL);
}

void handshakes_open(const struct listener *listeners, size_t count)
{
    timeout_ns = greeting_timeout_ns();
    handshakes.loop = loop;
    pause_timer = evtimer_new(loop, accept_again, NULL);
    for (size_t i = 0; i < count; i++)
        accepting[i] = loop_watch(listeners[i].socket, accept_one, (void *)&listeners[i]);
    keep_spare();
}

void handshakes_close(void)
{
    for (size_t i = 0; i < LISTENER_LIMIT && accepting[i]; i++)
        event_del(accepting[i]);
    pending_end_all(&handshakes);
}

bool handshakes_are_done(void)
{
    return !handshakes.count;
}
