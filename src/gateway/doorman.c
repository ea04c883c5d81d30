#include "gateway/doorman.h"

#include <errno.h>
#include <openssl/crypto.h>
#include <pthread.h>
#include <unistd.h>

#include "access/crowd.h"
#include "base/log.h"
#include "base/thread.h"
#include "gateway/visitor.h"
#include "wire/socket.h"

#define VISITOR_LIMIT 64
#define TICK_MS 250
#define PASSING_MS 100 // a manager sends as soon as it has connected

static struct doorman_orders orders;
static pthread_mutex_t link_lock = PTHREAD_MUTEX_INITIALIZER; // guards orders.link
static struct visitor visitors[VISITOR_LIMIT];                // the oldest first
static size_t visitor_count;

int door_take(int door, struct preface *preface)
{
    int connection = -1;
    int manager = door_accept(door);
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

static void forget(size_t index)
{
    visitor_count--;
    memmove(&visitors[index], &visitors[index + 1], (visitor_count - index) * sizeof *visitors);
}

static void make_room(void)
{
    uint64_t sources[VISITOR_LIMIT];
    for (size_t i = 0; i < visitor_count; i++)
        sources[i] = visitors[i].peer.source;
    size_t pick = crowd_pick(sources, visitor_count);
    log_once(LOG_WARN, "dropping connections such as that of %s: too many are joining one session",
             visitors[pick].peer.text);
    visitors[pick].conduit->close(visitors[pick].conduit);
    forget(pick);
}

static void receive(void)
{
    struct preface preface;
    int socket = door_take(orders.door, &preface);
    if (socket < 0)
        return;
    if (preface.preamble.version != STREAM_VERSION || preface.strand >= LINK_STRAND_LIMIT ||
        (bool)(preface.flags & PREFACE_TLS) != orders.uses_tls) {
        stream_refuse(socket, OUTCOME_TRY_AGAIN, "the preface does not fit the session; try again");
        close(socket);
        return;
    }
    if (visitor_count == VISITOR_LIMIT)
        make_room();
    visitor_count += visitor_open(&visitors[visitor_count], socket, &preface);
}

static void judge(struct visitor *visitor)
{
    if (CRYPTO_memcmp(visitor->said.proof.secret, orders.secret, SECRET_BYTES) != 0 ||
        visitor->said.proof.strand != visitor->preface.strand) {
        visitor_refuse(visitor, OUTCOME_TRY_AGAIN, "it tried to join a session that is not its own",
                       "the session is another client's; start the program again");
        return;
    }
    pthread_mutex_lock(&link_lock);
    if (!orders.link)
        visitor->conduit->close(visitor->conduit); // its next try finds the session gone
    else if (visitor_admit(visitor, (struct verdict){0}))
        link_adopt(orders.link, visitor->said.proof.strand, visitor->conduit);
    pthread_mutex_unlock(&link_lock);
}

static void serve_once(void)
{
    struct pollfd watches[VISITOR_LIMIT + 1];
    size_t count = visitor_count;
    for (size_t i = 0; i < count; i++)
        watches[i] = (struct pollfd){visitors[i].conduit->socket, POLLIN, 0};
    watches[count] = (struct pollfd){orders.door, POLLIN, 0};
    poll(watches, count + 1, count ? TICK_MS : NS_PER_S / NS_PER_MS);
    for (size_t i = count; i--;) {
        if (!watches[i].revents && clock_ns() < visitors[i].deadline)
            continue;
        enum hearing hearing = visitor_hear(&visitors[i]);
        if (hearing == HEARING_DONE)
            judge(&visitors[i]);
        if (hearing != HEARING_WAITS)
            forget(i);
    }
    if (watches[count].revents)
        receive();
}

static void *keep_door(void *unused)
{
    for (int64_t due = 0;; serve_once()) {
        if (clock_ns() >= due) {
            due = clock_ns() + NS_PER_S;
            orders.every_second();
        }
    }
    return unused;
}

bool doorman_start(const struct doorman_orders *given)
{
    orders = *given;
    return thread_start("doorman", keep_door, NULL);
}

void doorman_stop(void)
{
    pthread_mutex_lock(&link_lock);
    orders.link = NULL;
    pthread_mutex_unlock(&link_lock);
}
