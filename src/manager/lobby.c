#include "manager/lobby.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "access/crowd.h"
#include "base/clock.h"
#include "base/log.h"
#include "manager/gateways.h"
#include "manager/roster.h"

#define ACCEPT_PAUSE_NS (100 * NS_PER_MS)

struct guest {
    int socket;
    const struct listener *listener;
    struct peer peer;
    int64_t deadline;
    size_t received;
    union {
        struct preamble preamble;
        struct hello hello;
        struct preface preface;
    };
};

static struct guest *guests[LOBBY_SEATS]; // the oldest first
static size_t guest_count;
static void (*admit_guest)(int socket, const struct hello *hello, const struct origin *origin);
static int64_t timeout_ns;
static int spare_descriptor = -1; // given up to tell a client that there are no others
static int64_t paused_until;

static void keep_spare(void)
{
    if (spare_descriptor < 0)
        spare_descriptor = open("/dev/null", O_RDONLY | O_CLOEXEC);
}

void lobby_open(void (*admit)(int socket, const struct hello *hello, const struct origin *origin))
{
    timeout_ns = greeting_timeout_ns();
    admit_guest = admit;
    keep_spare();
}

static void dismiss(size_t seat)
{
    close(guests[seat]->socket);
    free(guests[seat]);
    guest_count--;
    for (size_t i = seat; i < guest_count; i++)
        guests[i] = guests[i + 1];
}

void lobby_close(void)
{
    while (guest_count)
        dismiss(guest_count - 1);
}

static bool stream_version_is_ours(const struct guest *guest)
{
    uint32_t version = guest->preamble.version;
    if (version == STREAM_VERSION)
        return true;
    log_warn("refused %s: it speaks stream version %u; this server speaks version %u",
             guest->peer.text, version, STREAM_VERSION);
    stream_refuse(guest->socket, OUTCOME_FINAL,
                  "the server speaks stream version %u and the client version %u; use the same "
                  "release of culvert on both sides",
                  STREAM_VERSION, version);
    return false;
}

static bool preamble_is_ours(const struct guest *guest)
{
    const struct preamble *preamble = &guest->preamble;
    if (preamble->magic == STREAM_MAGIC)
        return stream_version_is_ours(guest);
    if (preamble->magic != PROTOCOL_MAGIC) {
        log_info("refused a connection that is not from a culvert client");
        greeting_refuse(guest->socket, "this is a culvert server; use culvert's client library");
        return false;
    }
    if (guest->listener->address.scheme != SCHEME_UNIX) {
        log_warn("refused %s: it took %s for a Unix socket", guest->peer.text,
                 guest->listener->address.text);
        greeting_refuse(guest->socket, "the socket leads to a network port; name that port, with "
                                       "its scheme, or forward the server's Unix socket");
        return false;
    }
    if (preamble->version != PROTOCOL_VERSION) {
        log_warn("refused a client that speaks protocol version %u; this server speaks version %u",
                 preamble->version, PROTOCOL_VERSION);
        greeting_refuse(guest->socket,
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

static void take_hello(const struct guest *guest)
{
    if (!hello_is_valid(&guest->hello)) {
        log_warn("refused a client whose hello is malformed");
        greeting_refuse(guest->socket, "the client's hello is malformed; use the same release of "
                                       "culvert on both sides");
        return;
    }
    struct origin origin = {.pid = peer_process(guest->socket), .uid = guest->peer.user};
    snprintf(origin.tenant, sizeof origin.tenant, LOCAL_TENANT_FORMAT, origin.uid);
    memcpy(origin.entrance, entrance_of(guest->listener), strlen(entrance_of(guest->listener)));
    admit_guest(guest->socket, &guest->hello, &origin);
}

static void take_preface(const struct guest *guest)
{
    uint32_t flags = guest->preface.flags;
    if (flags & ~(uint32_t)(PREFACE_TLS | (flags & PREFACE_JOINS ? PREFACE_JOINS : PREFACE_ASKS))) {
        log_warn("refused %s: its preface is malformed", guest->peer.text);
        stream_refuse(guest->socket, OUTCOME_FINAL,
                      "the client's preface is malformed; use the same release of culvert on both "
                      "sides");
    } else if (!(flags & PREFACE_TLS) && !guest->listener->takes_clear) {
        log_warn("refused %s: it came to %s without TLS", guest->peer.text,
                 guest->listener->address.text);
        stream_refuse(guest->socket, OUTCOME_FINAL, "it takes only TLS there; %s",
                      guest->listener->address.scheme == SCHEME_TLS
                          ? "write the address as tls://HOST:PORT"
                          : "leave out --insecure and CULVERT_INSECURE");
    } else {
        gateways_route(guest->socket, &guest->preface, &guest->peer, entrance_of(guest->listener));
    }
}

// What follows a preface is the gateway's to read.
static size_t bytes_expected(const struct guest *guest)
{
    if (guest->received < sizeof guest->preamble)
        return sizeof guest->preamble;
    return guest->preamble.magic == STREAM_MAGIC ? sizeof guest->preface : sizeof guest->hello;
}

// Returns whether more is to come.
static bool hear(struct guest *guest)
{
    while (guest->received < bytes_expected(guest)) {
        ssize_t got = recv(guest->socket, (char *)&guest->hello + guest->received,
                           bytes_expected(guest) - guest->received, MSG_DONTWAIT);
        if (got <= 0)
            return got < 0 && (errno == EAGAIN || errno == EINTR);
        guest->received += (size_t)got;
        if (guest->received == sizeof guest->preamble && !preamble_is_ours(guest))
            return false;
    }
    if (guest->preamble.magic == STREAM_MAGIC)
        take_preface(guest);
    else
        take_hello(guest);
    return false;
}

void lobby_watch(struct watch *watch)
{
    for (size_t i = 0; i < guest_count; i++)
        watch_descriptor(watch, guests[i]->socket);
    if (guest_count)
        watch_until(watch, guests[0]->deadline);
    if (paused_until)
        watch_until(watch, paused_until);
}

void lobby_serve(const struct watch *watch)
{
    int64_t now = clock_ns();
    if (now >= paused_until)
        paused_until = 0;
    for (size_t seat = 0; seat < guest_count;) {
        struct guest *guest = guests[seat];
        bool stays = !watch_fired(watch, guest->socket) || hear(guest);
        if (stays && now >= guest->deadline) {
            double seconds = (double)timeout_ns / NS_PER_S;
            log_warn("refused %s: it was silent for %g s", guest->peer.text, seconds);
            greeting_refuse(guest->socket, "no hello came within %g s; try again", seconds);
            stays = false;
        }
        if (stays)
            seat++;
        else
            dismiss(seat);
    }
}

// A real client speaks at once, so one that has waited long is the least loss.
static void make_room(void)
{
    uint64_t sources[LOBBY_SEATS];
    for (size_t i = 0; i < guest_count; i++)
        sources[i] = guests[i]->peer.source;
    size_t seat = crowd_pick(sources, guest_count);
    greeting_refuse(guests[seat]->socket, "too many connections are waiting; try again");
    dismiss(seat);
}

static void seat_guest(int socket, const struct listener *listener)
{
    struct guest *guest = calloc(1, sizeof *guest);
    if (!guest) {
        greeting_refuse(socket, "the server is out of memory; try again later");
        close(socket);
        return;
    }
    if (guest_count == LOBBY_SEATS)
        make_room();
    guest->socket = socket;
    guest->listener = listener;
    guest->peer = peer_of(socket);
    guest->deadline = clock_ns() + timeout_ns;
    guests[guest_count++] = guest;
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

void lobby_accept(const struct listener *listener)
{
    keep_spare();
    int socket = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC);
    if (socket >= 0) {
        seat_guest(socket, listener);
        return;
    }
    if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)
        return;
    if ((errno == EMFILE || errno == ENFILE) && refuse_with_spare(listener->socket))
        return;
    // The connection stays queued, so watching the socket again at once would spin.
    log_once(LOG_WARN, "cannot accept clients for now: %s", strerror(errno));
    paused_until = clock_ns() + ACCEPT_PAUSE_NS;
}

bool lobby_is_accepting(void)
{
    return !paused_until;
}

bool lobby_is_empty(void)
{
    return guest_count == 0;
}
