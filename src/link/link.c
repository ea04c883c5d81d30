#include "link/link.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "link/trunk.h"

#define PINGS_AFTER_NOTICE 3
#define CLOSING_NS NS_PER_S
#define OWN_WATCHES 2 // the bell and strand 0
#define LAST_READS 1024

struct link {
    struct hub hub;
    struct trunk trunk;
    struct bulk bulk;
    atomic_bool dialling; // a thread is in dial() for strand 0
    bool composing;
    const char *failure;
    uint64_t bulk_finished; // in both directions, as of the last news
    int64_t rest_at;
    struct pollfd *watched;
    size_t watch_capacity;
};

static void free_link(struct link *link)
{
    line_close(&link->trunk.line);
    bulk_close(&link->bulk);
    backlog_close(&link->trunk.inbox);
    backlog_close(&link->trunk.outbox);
    hub_close(&link->hub);
    free(link->watched);
    free(link);
}

struct link *link_start(struct conduit *first, const struct link_options *options)
{
    struct link *link = calloc(1, sizeof *link);
    if (!link || !hub_open(&link->hub, options)) {
        first->close(first);
        free(link);
        return NULL;
    }
    struct trunk *trunk = &link->trunk;
    trunk->hub = &link->hub;
    trunk->bulk = &link->bulk;
    trunk->heard_at = clock_ns();
    line_offer(&trunk->line, first);
    if (!backlog_open(&trunk->outbox) || !backlog_open(&trunk->inbox)) {
        free_link(link);
        return NULL;
    }
    trunk_take_offer(trunk);
    trunk_read(trunk);
    return link;
}

void link_adopt(struct link *link, unsigned strand, struct conduit *conduit)
{
    if (strand >= LINK_STRAND_LIMIT || link->hub.stopped) {
        conduit->close(conduit);
        return;
    }
    if (strand) {
        line_offer(&link->bulk.strands[strand - 1].line, conduit);
        bell_ring(&link->bulk.strands[strand - 1].bell);
        link->bulk.needed = true;
    } else {
        line_offer(&link->trunk.line, conduit);
    }
    bell_ring(&link->hub.bell);
}

static void *redial(void *argument)
{
    struct link *link = argument;
    struct conduit *conduit = hub_dial(&link->hub, 0);
    if (conduit)
        line_offer(&link->trunk.line, conduit);
    link->dialling = false;
    bell_ring(&link->hub.bell);
    hub_leave(&link->hub);
    return NULL;
}

// Each of the next three returns when it is next due.
static int64_t keep_dialling(struct link *link, int64_t now)
{
    struct line *line = &link->trunk.line;
    if (!link->hub.options.dial || link->dialling || line->offered)
        return NEVER;
    if (now < line->dial_at)
        return line->dial_at;
    log_debug("the link's connection is broken; dialling again");
    line_back_off(line, &link->hub);
    link->dialling = true;
    hub_start_thread(&link->hub, "culvert-dial", redial, link);
    return NEVER;
}

static int64_t keep_pinging(struct link *link, int64_t now)
{
    struct trunk *trunk = &link->trunk;
    if (now >= trunk->spoke_at + link->hub.ping_ns) {
        trunk->must_ping = true;
        trunk->spoke_at = now;
        trunk_write(trunk);
    }
    if (now >= link->rest_at) {
        link->rest_at = now + link->hub.ping_ns / 2;
        if (!link->composing)
            backlog_rest(&trunk->outbox);
        if (!trunk->connection.unfinished)
            backlog_rest(&trunk->inbox);
    }
    return trunk->spoke_at + link->hub.ping_ns;
}

static int64_t silence_deadline(const struct link *link)
{
    const struct trunk *trunk = &link->trunk;
    return larger(trunk->heard_at, trunk->line.connected_at) + link->hub.silence_ns;
}

static int64_t keep_timers(struct link *link, int64_t now)
{
    struct trunk *trunk = &link->trunk;
    struct line *line = &trunk->line;
    // It may be this end that was not listening.
    if (now >= trunk->heard_at + link->hub.silence_ns)
        trunk_read(trunk);
    if (line->conduit && now >= silence_deadline(link))
        line_drop(line);
    int64_t due = trunk->heard_at + link->hub.outage_ns;
    if (now >= due)
        hub_fail_on_outage(&link->hub, "the connection");
    if (link->hub.stopped || trunk->peer_has_left)
        return now;
    if (!line->conduit)
        return smaller(due, keep_dialling(link, now));
    if (line->greeted)
        due = smaller(due, keep_pinging(link, now));
    return smaller(due, silence_deadline(link));
}

static void end(struct link *link)
{
    struct trunk *trunk = &link->trunk;
    // The peer's last messages, or a goodbye that explains the failure, may have come already.
    trunk->connection.readable = true;
    for (int i = 0; i < LAST_READS && trunk->connection.readable; i++)
        trunk_read(trunk);
    hub_fail(&link->hub, "the session was closed");
    link->failure = trunk->peer_said_goodbye ? "the peer closed the session" : link->hub.failure;
    trunk->farewell = trunk->peer_said_goodbye ? FRAME_GOODBYE : FRAME_ABORT;
    trunk_write(trunk);
    line_close(&trunk->line);
    bulk_wake(&link->bulk, 0, UINT64_MAX);
    trunk->news = true;
}

// Does all that needs no waiting, and returns when there will be more.
static int64_t work(struct link *link, int64_t now, bool try_reading)
{
    struct trunk *trunk = &link->trunk;
    bell_answer(&link->hub.bell);
    if (link->failure)
        return NEVER;
    uint64_t landed = link->hub.incoming.finished;
    trunk_take_offer(trunk);
    trunk_write(trunk);
    if (try_reading || trunk->connection.readable)
        trunk_read(trunk);
    if (trunk->agreed && link->bulk.needed)
        bulk_start(&link->bulk, &link->hub);
    int64_t due = keep_timers(link, now);
    if (link->hub.stopped || trunk->peer_has_left)
        end(link);
    uint64_t finished = link->hub.outgoing.finished + landed;
    trunk->news |= finished != link->bulk_finished;
    link->bulk_finished = finished;
    return trunk->connection.readable ? now : due;
}

static bool reserve_watches(struct link *link, size_t count)
{
    if (count <= link->watch_capacity)
        return true;
    struct pollfd *watched = reallocarray(link->watched, count, sizeof *watched);
    if (!watched)
        return false;
    link->watched = watched;
    link->watch_capacity = count;
    return true;
}

// True if one of the others is ready, or a signal came.
static bool watch(struct link *link, struct pollfd *others, size_t count, int64_t longest_ns)
{
    if (!reserve_watches(link, OWN_WATCHES + count)) {
        hub_fail_on_memory(&link->hub);
        poll(others, count, 0);
        return true;
    }
    struct pollfd *watched = link->watched;
    watched[1] = trunk_watch(&link->trunk);
    for (size_t i = 0; i < count; i++)
        watched[OWN_WATCHES + i] = (struct pollfd){.fd = others[i].fd, .events = others[i].events};
    bool ready = !bell_wait(&link->hub.bell, watched, OWN_WATCHES + count, longest_ns);
    for (size_t i = 0; i < count; i++)
        ready |= (others[i].revents = watched[OWN_WATCHES + i].revents) != 0;
    if (watched[1].revents & (link->trunk.line.greeted ? ~POLLOUT : ~0))
        link->trunk.connection.readable = true;
    return ready;
}

void link_advance(struct link *link, struct pollfd *others, size_t count, int64_t longest_ns)
{
    struct trunk *trunk = &link->trunk;
    int64_t now = clock_ns();
    int64_t deadline = longest_ns > NEVER - now ? NEVER : now + longest_ns;
    // With nothing else to watch and no time to wait, a read does the job of poll() as well.
    bool only_reads = !count && longest_ns <= 0;
    int64_t due = work(link, now, only_reads);
    for (bool done = only_reads || (trunk->news && !count); !done;) {
        int64_t until = due < deadline ? due : deadline;
        done = watch(link, others, count, trunk->news ? 0 : until - now);
        now = clock_ns();
        due = work(link, now, false);
        done |= trunk->news || now >= deadline;
    }
    trunk->news = false;
}

void link_close(struct link *link)
{
    int64_t deadline = clock_ns() + CLOSING_NS;
    // A goodbye ends the transfers, so those under way get the first half of the time.
    const struct transfers *outgoing = &link->hub.outgoing;
    for (int64_t left; !link->failure && (left = deadline - clock_ns()) > 0;) {
        if (outgoing->finished < outgoing->added && left > CLOSING_NS / 2)
            left -= CLOSING_NS / 2;
        else
            link->trunk.farewell = FRAME_GOODBYE;
        link_advance(link, NULL, 0, left);
    }
    if (!link->failure)
        end(link);
    hub_await_threads(&link->hub);
    free_link(link);
}

const char *link_failure(const struct link *link)
{
    return link->failure;
}

void link_expect_end(struct link *link)
{
    link->hub.outage_ns = PINGS_AFTER_NOTICE * link->hub.ping_ns;
}

bool link_peer_said_goodbye(const struct link *link)
{
    return link->failure && link->trunk.peer_said_goodbye;
}

bool link_has_room(const struct link *link)
{
    return trunk_has_room(&link->trunk);
}

void *link_compose(struct link *link, size_t capacity)
{

    (void)capacity; // the largest message always fits
    link->composing = true;
    return backlog_space(&link->trunk.outbox) + sizeof(struct frame);
}

void link_commit(struct link *link, size_t size)
{
    link->composing = false;
    if (size > LINK_MESSAGE_LIMIT)
        hub_fail(&link->hub, "a message of %zu bytes was too large to send", size);
    if (size && !link->hub.stopped)
        trunk_commit(&link->trunk, size);
}

const void *link_peek(struct link *link, size_t *size)
{
    const struct backlog *inbox = &link->trunk.inbox;
    if (inbox->start == inbox->end)
        return NULL;
    const struct frame *frame = (const struct frame *)backlog_at(inbox, inbox->start, size);
    *size = frame->detail;
    return frame + 1;
}

void link_consume(struct link *link)
{
    size_t size;
    if (link_peek(link, &size))
        backlog_release(&link->trunk.inbox, link->trunk.inbox.start + message_span(size));
}

static uint64_t add_transfer(struct link *link, struct transfers *transfers, void *bytes,
                             size_t size)
{
    uint64_t first_piece = transfers->pieces;
    if (!transfers_add(transfers, bytes, size)) {
        hub_fail_on_memory(&link->hub);
        return transfers->added + 1;
    }
    link->bulk.needed = true;
    bulk_wake(&link->bulk, first_piece, transfers->pieces);
    return transfers->added;
}

uint64_t link_send_bulk(struct link *link, const void *bytes, size_t size)
{
    return add_transfer(link, &link->hub.outgoing, (void *)bytes, size);
}

uint64_t link_expect_bulk(struct link *link, void *bytes, size_t size)
{
    return add_transfer(link, &link->hub.incoming, bytes, size);
}

uint64_t link_bulk_sent(struct link *link)
{
    return link->hub.outgoing.finished;
}

uint64_t link_bulk_received(struct link *link)
{
    return link->hub.incoming.finished;
}

bool link_carries_bulk(const struct link *link)
{
    const struct hub *hub = &link->hub;
    return hub->outgoing.finished < hub->outgoing.added ||
           hub->incoming.finished < hub->incoming.added;
}
