#include "manager/lobby.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"

#define HELLO_TIMEOUT_S 10
#define ACCEPT_PAUSE_NS (100 * NS_PER_MS)

struct guest {
    int socket;
    int64_t deadline;
    size_t received;
    struct hello hello;
};

static struct guest *guests[LOBBY_SEATS]; // the oldest first
static size_t guest_count;
static void (*admit_guest)(int socket, const struct hello *hello);
static int spare_descriptor = -1; // given up to tell a client that there are no others
static int64_t paused_until;

static void keep_spare(void)
{
    if (spare_descriptor < 0)
        spare_descriptor = open("/dev/null", O_RDONLY | O_CLOEXEC);
}

void lobby_open(void (*admit)(int socket, const struct hello *hello))
{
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

static bool preamble_is_ours(const struct guest *guest)
{
    const struct preamble *preamble = &guest->hello.preamble;
    if (preamble->magic != PROTOCOL_MAGIC) {
        log_info("refused a connection that is not from a culvert client");
        greeting_refuse(guest->socket, "this is a culvert server; use culvert's client library");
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

// Returns whether more of the hello is to come.
static bool hear(struct guest *guest)
{
    ssize_t got = recv(guest->socket, (char *)&guest->hello + guest->received,
                       sizeof guest->hello - guest->received, MSG_DONTWAIT);
    if (got <= 0)
        return got < 0 && (errno == EAGAIN || errno == EINTR);
    guest->received += (size_t)got;
    if (guest->received >= sizeof(struct preamble) && !preamble_is_ours(guest))
        return false;
    if (guest->received < sizeof guest->hello)
        return true;
    if (hello_is_valid(&guest->hello)) {
        admit_guest(guest->socket, &guest->hello);
    } else {
        log_warn("refused a client whose hello is malformed");
        greeting_refuse(guest->socket, "the client's hello is malformed; use the same release of "
                                       "culvert on both sides");
    }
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
            greeting_refuse(guest->socket, "no hello came within %d seconds; try again",
                            HELLO_TIMEOUT_S);
            stays = false;
        }
        if (stays)
            seat++;
        else
            dismiss(seat);
    }
}

static void seat_guest(int socket)
{
    struct guest *guest = calloc(1, sizeof *guest);
    if (!guest) {
        greeting_refuse(socket, "the server is out of memory; try again later");
        close(socket);
        return;
    }
    // A real client sends its hello at once, so the one that has waited longest is the least loss.
    if (guest_count == LOBBY_SEATS) {
        greeting_refuse(guests[0]->socket, "too many connections are waiting; try again");
        dismiss(0);
    }
    guest->socket = socket;
    guest->deadline = clock_ns() + HELLO_TIMEOUT_S * NS_PER_S;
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

void lobby_accept(int listening_socket)
{
    keep_spare();
    int socket = accept4(listening_socket, NULL, NULL, SOCK_CLOEXEC);
    if (socket >= 0) {
        seat_guest(socket);
        return;
    }
    if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)
        return;
    if ((errno == EMFILE || errno == ENFILE) && refuse_with_spare(listening_socket))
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
