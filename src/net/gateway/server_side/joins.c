#include "net/gateway/server_side/joins.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "net/auth/pending.h"
#include "net/gateway/server_side/handshake.h"
#include "os/socket.h"
#include "os/thread.h"

#define JOINING_LIMIT 64
#define PASSING_MS 100 // a manager sends as soon as it has connected

struct joining {
    struct pending pending;
    struct handshake handshake;
};

static struct join_options options;
static pthread_mutex_t link_lock = PTHREAD_MUTEX_INITIALIZER; // guards options.link

int join_socket_take(int join_socket, struct preface *preface)
{
    int connection = -1;
    int manager = join_socket_accept(join_socket);
    if (manager < 0) {
        if (errno == EMFILE || errno == ENFILE) // it stays queued, so trying at once would spin
            poll(NULL, 0, PASSING_MS);
        return -1;
    }
    poll(&(struct pollfd){manager, POLLIN, 0}, 1, PASSING_MS);
    if (!socket_receive(manager, preface, sizeof *preface, &connection) && connection >= 0) {
        close(connection);
        connection = -1;
    }
    close(manager);
    return connection;
}

static void judge(struct handshake *handshake)
{
    if (CRYPTO_memcmp(handshake->said.proof.secret, options.secret, SECRET_BYTES) != 0 ||
        handshake->said.proof.subflow != handshake->preface.subflow) {
        handshake_refuse(handshake, OUTCOME_TRY_AGAIN,
                         "it tried to join a session that is not its own",
                         "the session is another client's; start the program again");
        return;
    }
    pthread_mutex_lock(&link_lock);
    if (!options.link)
        handshake->transport->close(handshake->transport); // its next try finds the session gone
    else if (handshake_admit(handshake, (struct verdict){0}))
        link_adopt(options.link, handshake->said.proof.subflow, handshake->transport);
    pthread_mutex_unlock(&link_lock);
}

static bool hear(void *record)
{
    struct handshake *handshake = &((struct joining *)record)->handshake;
    enum hearing hearing = handshake_hear(handshake);
    if (hearing == HEARING_DONE)
        judge(handshake);
    return hearing == HEARING_WAITS;
}

static void end(void *record, enum pending_end why)
{
    struct handshake *handshake = &((struct joining *)record)->handshake;
    if (why == PENDING_DISPLACED)
        log_once(LOG_WARN,
                 "dropping connections such as that of %s: too many are joining one session",
                 handshake->peer.text);
    if (why != PENDING_DONE)
        handshake->transport->close(handshake->transport);
}

static struct pending_table joinings = {JOINING_LIMIT, hear, .end = end};

static void receive(int join_socket, short events, void *unused)
{
    (void)events, (void)unused;
    struct preface preface;
    struct handshake handshake;
    int socket = join_socket_take(join_socket, &preface);
    if (socket < 0)
        return;
    if (preface.preamble.version != STREAM_VERSION || preface.subflow >= LINK_SUBFLOW_LIMIT ||
        (bool)(preface.flags & PREFACE_TLS) != options.uses_tls) {
        stream_refuse(socket, OUTCOME_TRY_AGAIN, "the preface does not fit the session; try again");
        close(socket);
    } else if (handshake_open(&handshake, socket, &preface)) {
        struct joining joining = {
            {socket, handshake.peer.source, handshake.deadline, .events = EV_READ}, handshake};
        pending_add(&joinings, &joining, sizeof joining);
    }
}

static _Noreturn void end_session(int checker, short events, void *unused)
{
    (void)checker, (void)events, (void)unused;
    _exit(EXIT_SUCCESS);
}

static void *accept_joins(void *unused)
{
    event_base_dispatch(joinings.loop);
    return unused;
}

static bool watch(int descriptor, event_callback_fn on_readable)
{
    struct event *event =
        event_new(joinings.loop, descriptor, EV_READ | EV_PERSIST, on_readable, NULL);
    return event && event_add(event, NULL) == 0;
}

bool joins_start(const struct join_options *given)
{
    options = *given;
    return (joinings.loop = event_base_new()) && watch(options.join_socket, receive) &&
           (options.token_checker < 0 || watch(options.token_checker, end_session)) &&
           thread_start("culvert-joins", accept_joins, NULL);
}

void joins_stop(void)
{
    pthread_mutex_lock(&link_lock);
    options.link = NULL;
    pthread_mutex_unlock(&link_lock);
}
