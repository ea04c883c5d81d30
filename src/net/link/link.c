#include "net/link/link.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "net/link/message_flow.h"
#include "os/thread.h"

#define FEWEST_SUBFLOWS 2
#define MOST_SUBFLOWS 8
#define PINGS_AFTER_NOTICE 3
#define CLOSING_NS NS_PER_S
#define OWN_WATCHES 2 // the wakeup and subflow 0
#define LAST_READS 1024

struct link {
    struct link_state link_state;
    struct message_flow message_flow;
    struct bulk bulk;
    atomic_bool dialling; // a thread is in dial() for subflow 0
    bool composing;
    const char *failure;
    uint64_t bulk_finished; // in both directions, as of the last news
    int64_t rest_at;
    struct pollfd *watched;
    size_t watch_capacity;
};

static void free_link(struct link *link)
{
    line_close(&link->message_flow.line);
    bulk_close(&link->bulk);
    backlog_close(&link->message_flow.inbox);
    backlog_close(&link->message_flow.outbox);
    link_state_close(&link->link_state);
    free(link->watched);
    free(link);
}

struct link *link_start(struct transport *first, const struct link_options *options)
{
    struct link *link = calloc(1, sizeof *link);
    if (!link || !link_state_open(&link->link_state, options)) {
        first->close(first);
        free(link);
        return NULL;
    }
    struct message_flow *message_flow = &link->message_flow;
    message_flow->link_state = &link->link_state;
    message_flow->bulk = &link->bulk;
    message_flow->heard_at = clock_ns();
    line_offer(&message_flow->line, first);
    if (!backlog_open(&message_flow->outbox) || !backlog_open(&message_flow->inbox)) {
        free_link(link);
        return NULL;
    }
    message_flow_take_offer(message_flow);
    message_flow_read(message_flow);
    return link;
}

void link_adopt(struct link *link, unsigned subflow, struct transport *transport)
{
    if (subflow >= LINK_SUBFLOW_LIMIT || link->link_state.stopped) {
        transport->close(transport);
        return;
    }
    if (subflow) {
        line_offer(&link->bulk.subflows[subflow - 1].line, transport);
        wakeup_signal(&link->bulk.subflows[subflow - 1].wakeup);
        link->bulk.needed = true;
    } else {
        line_offer(&link->message_flow.line, transport);
    }
    wakeup_signal(&link->link_state.wakeup);
}

static void *redial(void *argument)
{
    struct link *link = argument;
    struct transport *transport = link_state_dial(&link->link_state, 0);
    if (transport)
        line_offer(&link->message_flow.line, transport);
    link->dialling = false;
    wakeup_signal(&link->link_state.wakeup);
    link_state_leave(&link->link_state);
    return NULL;
}

// Each of the next three returns when it is next due.
static int64_t keep_dialling(struct link *link, int64_t now)
{
    struct line *line = &link->message_flow.line;
    if (!link->link_state.options.dial || link->dialling || line->offered)
        return NEVER;
    if (now < line->dial_at)
        return line->dial_at;
    log_debug("the link's connection is broken; dialling again");
    line_back_off(line, &link->link_state);
    link->dialling = true;
    link_state_start_thread(&link->link_state, "culvert-dial", redial, link);
    return NEVER;
}

static int64_t keep_pinging(struct link *link, int64_t now)
{
    struct message_flow *message_flow = &link->message_flow;
    if (now >= message_flow->spoke_at + link->link_state.ping_ns) {
        message_flow->must_ping = true;
        message_flow->spoke_at = now;
        message_flow_write(message_flow);
    }
    if (now >= link->rest_at) {
        link->rest_at = now + link->link_state.ping_ns / 2;
        if (!link->composing)
            backlog_rest(&message_flow->outbox);
        if (!message_flow->connection.unfinished)
            backlog_rest(&message_flow->inbox);
    }
    return message_flow->spoke_at + link->link_state.ping_ns;
}

static int64_t silence_deadline(const struct link *link)
{
    const struct message_flow *message_flow = &link->message_flow;
    return max_u64(message_flow->heard_at, message_flow->line.connected_at) +
           link->link_state.silence_ns;
}

static int64_t keep_timers(struct link *link, int64_t now)
{
    struct message_flow *message_flow = &link->message_flow;
    struct line *line = &message_flow->line;
    // It may be this end that was not listening.
    if (now >= message_flow->heard_at + link->link_state.silence_ns)
        message_flow_read(message_flow);
    if (line->transport && now >= silence_deadline(link))
        line_drop(line);
    int64_t due = message_flow->heard_at + link->link_state.outage_ns;
    if (now >= due)
        link_state_fail_on_outage(&link->link_state, "the connection");
    if (link->link_state.stopped || message_flow->peer_has_left)
        return now;
    if (!line->transport)
        return min_u64(due, keep_dialling(link, now));
    if (line->greeted)
        due = min_u64(due, keep_pinging(link, now));
    return min_u64(due, silence_deadline(link));
}

static void end(struct link *link)
{
    struct message_flow *message_flow = &link->message_flow;
    // The peer's last messages, or a goodbye that explains the failure, may have come already.
    message_flow->connection.readable = true;
    for (int i = 0; i < LAST_READS && message_flow->connection.readable; i++)
        message_flow_read(message_flow);
    link_state_fail(&link->link_state, "the session was closed");
    link->failure =
        message_flow->peer_said_goodbye ? "the peer closed the session" : link->link_state.failure;
    message_flow->farewell = message_flow->peer_said_goodbye ? FRAME_GOODBYE : FRAME_ABORT;
    message_flow_write(message_flow);
    line_close(&message_flow->line);
    bulk_wake(&link->bulk, 0, UINT64_MAX);
    message_flow->news = true;
}

// Does all that needs no waiting, and returns when there will be more.
static int64_t work(struct link *link, int64_t now, bool try_reading)
{
    struct message_flow *message_flow = &link->message_flow;
    wakeup_take(&link->link_state.wakeup);
    if (link->failure)
        return NEVER;
    uint64_t landed = link->link_state.incoming.finished;
    message_flow_take_offer(message_flow);
    message_flow_write(message_flow);
    if (try_reading || message_flow->connection.readable)
        message_flow_read(message_flow);
    if (message_flow->agreed && link->bulk.needed)
        bulk_start(&link->bulk, &link->link_state);
    int64_t due = keep_timers(link, now);
    if (link->link_state.stopped || message_flow->peer_has_left)
        end(link);
    uint64_t finished = link->link_state.outgoing.finished + landed;
    message_flow->news |= finished != link->bulk_finished;
    link->bulk_finished = finished;
    return message_flow->connection.readable ? now : due;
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
        link_state_fail_on_memory(&link->link_state);
        poll(others, count, 0);
        return true;
    }
    struct pollfd *watched = link->watched;
    watched[1] = message_flow_watch(&link->message_flow);
    for (size_t i = 0; i < count; i++)
        watched[OWN_WATCHES + i] = (struct pollfd){.fd = others[i].fd, .events = others[i].events};
    bool ready = !wakeup_wait(&link->link_state.wakeup, watched, OWN_WATCHES + count, longest_ns);
    for (size_t i = 0; i < count; i++)
        ready |= (others[i].revents = watched[OWN_WATCHES + i].revents) != 0;
    if (watched[1].revents & (link->message_flow.line.greeted ? ~POLLOUT : ~0))
        link->message_flow.connection.readable = true;
    return ready;
}

void link_advance(struct link *link, struct pollfd *others, size_t count, int64_t longest_ns)
{
    struct message_flow *message_flow = &link->message_flow;
    int64_t now = clock_ns();
    int64_t deadline = longest_ns > NEVER - now ? NEVER : now + longest_ns;
    // With nothing else to watch and no time to wait, a read does the job of poll() as well.
    bool only_reads = !count && longest_ns <= 0;
    int64_t due = work(link, now, only_reads);
    for (bool done = only_reads || (message_flow->news && !count); !done;) {
        int64_t until = due < deadline ? due : deadline;
        done = watch(link, others, count, message_flow->news ? 0 : until - now);
        now = clock_ns();
        due = work(link, now, false);
        done |= message_flow->news || now >= deadline;
    }
    message_flow->news = false;
}

void link_close(struct link *link)
{
    int64_t deadline = clock_ns() + CLOSING_NS;
    // A goodbye ends the transfers, so those under way get the first half of the time.
    const struct transfers *outgoing = &link->link_state.outgoing;
    for (int64_t left; !link->failure && (left = deadline - clock_ns()) > 0;) {
        if (outgoing->finished < outgoing->added && left > CLOSING_NS / 2)
            left -= CLOSING_NS / 2;
        else
            link->message_flow.farewell = FRAME_GOODBYE;
        link_advance(link, NULL, 0, left);
    }
    if (!link->failure)
        end(link);
    link_state_await_threads(&link->link_state);
    free_link(link);
}

const char *link_failure(const struct link *link)
{
    return link->failure;
}

void link_expect_end(struct link *link)
{
    link->link_state.outage_ns = PINGS_AFTER_NOTICE * link->link_state.ping_ns;
}

bool link_peer_said_goodbye(const struct link *link)
{
    return link->failure && link->message_flow.peer_said_goodbye;
}

bool link_has_room(const struct link *link)
{
    return message_flow_has_room(&link->message_flow);
}

void *link_compose(struct link *link, size_t capacity)
{

    (void)capacity; // the largest message always fits
    link->composing = true;
    return backlog_space(&link->message_flow.outbox) + sizeof(struct frame);
}

void link_commit(struct link *link, size_t size)
{
    link->composing = false;
    if (size > LINK_MESSAGE_LIMIT)
        link_state_fail(&link->link_state, "a message of %zu bytes was too large to send", size);
    if (size && !link->link_state.stopped)
        message_flow_commit(&link->message_flow, size);
}

const void *link_peek(struct link *link, size_t *size)
{
    const struct backlog *inbox = &link->message_flow.inbox;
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
        backlog_release(&link->message_flow.inbox,
                        link->message_flow.inbox.start + message_span(size));
}

static uint64_t add_transfer(struct link *link, struct transfers *transfers, void *bytes,
                             size_t size)
{
    uint64_t first_piece = transfers->pieces;
    if (!transfers_add(transfers, bytes, size)) {
        link_state_fail_on_memory(&link->link_state);
        return transfers->added + 1;
    }
    link->bulk.needed = true;
    bulk_wake(&link->bulk, first_piece, transfers->pieces);
    return transfers->added;
}

uint64_t link_send_bulk(struct link *link, const void *bytes, size_t size)
{
    return add_transfer(link, &link->link_state.outgoing, (void *)bytes, size);
}

uint64_t link_expect_bulk(struct link *link, void *bytes, size_t size)
{
    return add_transfer(link, &link->link_state.incoming, bytes, size);
}

uint64_t link_bulk_sent(struct link *link)
{
    return link->link_state.outgoing.finished;
}

uint64_t link_bulk_received(struct link *link)
{
    return link->link_state.incoming.finished;
}

bool link_carries_bulk(const struct link *link)
{
    const struct link_state *link_state = &link->link_state;
    return link_state->outgoing.finished < link_state->outgoing.added ||
           link_state->incoming.finished < link_state->incoming.added;
}

unsigned bulk_subflows(void)
{
    unsigned by_cores = (unsigned)max_u64(FEWEST_SUBFLOWS, min_u64(usable_cores(), MOST_SUBFLOWS));
    return setting_number(SETTING_STRANDS, 1, LINK_SUBFLOW_LIMIT - 1, by_cores);
}
