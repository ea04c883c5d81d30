// Only a receiver judges a connection: it reads when a piece is due, and silence then means a
// break. A sender cannot tell a dead peer from one that does not expect the transfer yet.
#include "net/link/bulk.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>

#include "base/clock.h"
#include "net/link/compression.h"

#define KEEPALIVE_SECONDS 30

// One direction of a subflow.
struct flow {
    uint64_t position;
    bool active; // the rest describes the piece at that position
    struct piece piece;
    struct label label;
    size_t moved; // of the label and what follows it
};

// What only the subflow's thread sees.
struct carrier {
    struct bulk_subflow *subflow;
    struct link_state *link_state;
    struct line *line;
    struct flow out, in;
    uint64_t furthest; // the position after the last piece that was ever begun
    int64_t piece_began_at;
    struct packer packer;
    char *packed; // an incoming block
    bool must_dial;
    bool waiting;       // for the peer
    int64_t alive_at;   // the last sign of life, or the start of the wait if that is later
    int64_t timeout_ns; // grows while connections are given up with no piece landed
};

static uint64_t piece_at(const struct carrier *carrier, uint64_t position)
{
    return position * carrier->link_state->options.bulk_subflows + carrier->subflow->number - 1;
}

static bool piece_is_due(const struct carrier *carrier)
{
    return piece_at(carrier, carrier->in.position) < carrier->link_state->incoming.pieces;
}

static bool has_work(const struct carrier *carrier)
{
    const struct transfers *outgoing = &carrier->link_state->outgoing;
    bool unconfirmed =
        carrier->furthest && piece_at(carrier, carrier->furthest - 1) >= outgoing->finished_pieces;
    return piece_is_due(carrier) || unconfirmed ||
           piece_at(carrier, carrier->furthest) < outgoing->pieces;
}

static void release(struct carrier *carrier, struct transfers *transfers, struct flow *flow)
{
    flow->active = false;
    if (transfers_release(transfers, &flow->piece))
        wakeup_signal(&carrier->link_state->wakeup);
}

static void abandon_pieces(struct carrier *carrier)
{
    if (carrier->out.active)
        release(carrier, &carrier->link_state->outgoing, &carrier->out);
    carrier->in.active = false;
}

static void drop(struct carrier *carrier)
{
    line_drop(carrier->line);
    abandon_pieces(carrier);
}

static size_t wire_size(const struct flow *flow)
{
    return sizeof flow->label +
           (flow->label.packed_size ? flow->label.packed_size : flow->piece.size);
}

// The bytes of the piece that cross next: the rest of its label, or of what follows that.
static char *next_bytes(struct flow *flow, char *packed, size_t *size)
{
    if (flow->moved < sizeof flow->label) {
        *size = sizeof flow->label - flow->moved;
        return (char *)&flow->label + flow->moved;
    }
    *size = wire_size(flow) - flow->moved;
    return (flow->label.packed_size ? packed : flow->piece.bytes) +
           (flow->moved - sizeof flow->label);
}

static bool begin_sending(struct carrier *carrier)
{
    struct flow *out = &carrier->out;
    uint64_t index = piece_at(carrier, out->position);
    if (index >= carrier->link_state->outgoing.pieces)
        return false;
    if (!transfers_find(&carrier->link_state->outgoing, index, &out->piece)) {
        link_state_fail_on_garbage(carrier->link_state,
                                   "an acknowledgement of bulk data that it lacks");
        return false;
    }
    out->label = (struct label){index, out->piece.transfer_size,
                                packer_pack(&carrier->packer, out->piece.bytes, out->piece.size)};
    out->moved = 0;
    carrier->furthest = max_u64(carrier->furthest, out->position + 1);
    carrier->piece_began_at = clock_ns();
    return out->active = true;
}

// This and receive_piece() return false if they have to wait.
static bool send_piece(struct carrier *carrier)
{
    struct flow *out = &carrier->out;
    if (!out->active && !begin_sending(carrier))
        return false;
    while (out->moved < wire_size(out)) {
        size_t size;
        const char *bytes = next_bytes(out, carrier->packer.packed, &size);
        ssize_t moved = carrier->line->transport->write(carrier->line->transport, bytes, size);
        if (moved < 0)
            drop(carrier);
        if (moved <= 0)
            return moved < 0;
        out->moved += moved;
    }
    packer_note_wire(&carrier->packer, out->moved, clock_ns() - carrier->piece_began_at);
    out->position++;
    release(carrier, &carrier->link_state->outgoing, out);
    return true;
}

static bool accept_label(struct carrier *carrier)
{
    const struct flow *in = &carrier->in;
    if (in->label.piece != piece_at(carrier, in->position))
        link_state_fail_on_garbage(carrier->link_state, "bulk data out of order");
    else if (in->label.transfer_size != in->piece.transfer_size)
        link_state_fail(carrier->link_state,
                        "the peer sent %" PRIu64 " bytes of bulk data where %" PRIu64
                        " were expected",
                        in->label.transfer_size, in->piece.transfer_size);
    else if (in->label.packed_size && in->label.packed_size >= in->piece.size)
        link_state_fail_on_garbage(carrier->link_state, "oversized compressed data");
    else if (in->label.packed_size && !carrier->packed && !(carrier->packed = malloc(PIECE_BYTES)))
        link_state_fail_on_memory(carrier->link_state);
    else
        return true;
    return false;
}

static bool receive_piece(struct carrier *carrier)
{
    struct flow *in = &carrier->in;
    struct transfers *incoming = &carrier->link_state->incoming;
    if (!in->active) {
        if (!piece_is_due(carrier) ||
            !transfers_find(incoming, piece_at(carrier, in->position), &in->piece))
            return false;
        in->active = true;
        in->moved = 0;
    }
    while (in->moved < sizeof in->label || in->moved < wire_size(in)) {
        size_t size;
        char *bytes = next_bytes(in, carrier->packed, &size);
        ssize_t moved = carrier->line->transport->read(carrier->line->transport, bytes, size);
        if (moved < 0)
            drop(carrier);
        if (moved <= 0)
            return moved < 0;
        carrier->waiting = false;
        in->moved += moved;
        if (in->moved == sizeof in->label && !accept_label(carrier))
            return true;
    }
    if (in->label.packed_size &&
        !unpack(carrier->packed, in->label.packed_size, in->piece.bytes, in->piece.size)) {
        link_state_fail_on_garbage(carrier->link_state, "malformed compressed data");
        return true;
    }
    in->position++;
    carrier->timeout_ns = carrier->link_state->silence_ns;
    release(carrier, incoming, in);
    return true;
}

// Bulk subflows carry no pings, and routers forget idle connections. Other sockets refuse this.
static void keep_alive(int socket)
{
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEPALIVE_SECONDS}, sizeof(int));
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
}

static void note_waiting(struct carrier *carrier, bool waiting, int64_t now)
{
    if (!waiting || !carrier->waiting)
        carrier->alive_at = now;
    carrier->waiting = waiting;
}

// Returns what happened on the socket.
static short sleep_until(struct carrier *carrier, short events, int64_t deadline)
{
    struct transport *transport = carrier->line->transport;
    struct pollfd watched[2] = {[1] = {.fd = transport ? transport->socket : -1, .events = events}};
    wakeup_wait(&carrier->subflow->wakeup, watched, 2, deadline - clock_ns());
    return watched[1].revents;
}

// `now` is from before the last read, so that time spent stopped is not taken for silence.
static void await_peer(struct carrier *carrier, short events, int64_t now)
{
    int64_t deadline =
        max_u64(carrier->alive_at, carrier->line->connected_at) + carrier->timeout_ns;
    if (now < deadline) {
        sleep_until(carrier, events, deadline);
        return;
    }
    if (carrier->line->greeted && 4 * carrier->timeout_ns <= carrier->link_state->options.grace_ns)
        carrier->timeout_ns *= 2;
    drop(carrier);
}

static void carry(struct carrier *carrier, int64_t now)
{
    bool dials = carrier->link_state->options.dial;
    if (dials && carrier->subflow->request &&
        atomic_exchange(&carrier->subflow->request, 0) > carrier->line->peer_generation) {
        carrier->must_dial = true;
        drop(carrier);
        return;
    }
    bool busy = receive_piece(carrier);
    if (carrier->line->transport)
        busy |= send_piece(carrier);
    if (busy)
        return;
    short events = carrier->out.active ? POLLOUT : 0;
    note_waiting(carrier, carrier->in.active, clock_ns());
    if (carrier->in.active)
        await_peer(carrier, events | POLLIN, now);
    else if (sleep_until(carrier, events | POLLRDHUP, NEVER) & ~POLLOUT)
        drop(carrier);
}

static void greet(struct carrier *carrier, int64_t now)
{
    struct line *line = carrier->line;
    if (!line_greet(line, carrier->link_state)) {
        note_waiting(carrier, has_work(carrier), now);
        if (line->transport)
            await_peer(carrier, line_greeting_events(line), now);
    } else if (line->theirs.position > carrier->furthest) {
        link_state_fail_on_garbage(carrier->link_state,
                                   "a position in bulk data that was never sent");
    } else {
        carrier->out.position = line->theirs.position;
        carrier->must_dial = carrier->waiting = false;
        keep_alive(line->transport->socket);
    }
}

static void reconnect(struct carrier *carrier, int64_t now)
{
    struct link_state *link_state = carrier->link_state;
    struct line *line = carrier->line;
    note_waiting(carrier, has_work(carrier), now);
    int64_t deadline = carrier->waiting ? carrier->alive_at + link_state->outage_ns : NEVER;
    if (now >= deadline) {
        link_state_fail_on_outage(link_state, "a connection for bulk data");
    } else if (!link_state->options.dial) {
        if (carrier->waiting) {
            carrier->subflow->request = line->ours.generation + 1;
            wakeup_signal(&link_state->wakeup);
        }
        sleep_until(carrier, 0, deadline);
    } else if (!carrier->waiting && !carrier->must_dial && !carrier->subflow->request) {
        sleep_until(carrier, 0, NEVER);
    } else if (now < line->dial_at) {
        sleep_until(carrier, 0, line->dial_at);
    } else {
        line_offer(line, link_state_dial(link_state, carrier->subflow->number));
        line_back_off(line, link_state);
    }
}

static void *run_subflow(void *argument)
{
    struct bulk_subflow *subflow = argument;
    struct link_state *link_state = subflow->link_state;
    struct carrier carrier = {.subflow = subflow,
                              .link_state = link_state,
                              .line = &subflow->line,
                              .must_dial = true,
                              .timeout_ns = link_state->silence_ns};
    for (wakeup_take(&subflow->wakeup); !link_state->stopped; wakeup_take(&subflow->wakeup)) {
        int64_t now = clock_ns();
        if (line_take_offer(carrier.line, link_state, carrier.in.position)) {
            abandon_pieces(&carrier);
            if (!link_state->options.dial)
                subflow->request = 0;
        }
        if (carrier.line->greeted)
            carry(&carrier, now);
        else if (carrier.line->transport)
            greet(&carrier, now);
        else
            reconnect(&carrier, now);
    }
    drop(&carrier);
    packer_close(&carrier.packer);
    free(carrier.packed);
    link_state_leave(link_state);
    return NULL;
}

void bulk_start(struct bulk *bulk, struct link_state *link_state)
{
    while (bulk->started < link_state->options.bulk_subflows && !link_state->stopped) {
        struct bulk_subflow *subflow = &bulk->subflows[bulk->started];
        if (!wakeup_open(&subflow->wakeup)) {
            link_state_fail(link_state,
                            "the gateway ran out of file descriptors; raise `ulimit -n`");
            return;
        }
        subflow->link_state = link_state;
        subflow->number = ++bulk->started;
        link_state_start_thread(link_state, "culvert-bulk", run_subflow, subflow);
    }
}

void bulk_wake(struct bulk *bulk, uint64_t first, uint64_t end)
{
    for (uint64_t piece = first; piece < min_u64(end, first + bulk->started); piece++)
        wakeup_signal(&bulk->subflows[piece % bulk->started].wakeup);
}

void bulk_close(struct bulk *bulk)
{
    for (unsigned i = 0; i < COUNT_OF(bulk->subflows); i++) {
        line_close(&bulk->subflows[i].line);
        if (i < bulk->started)
            wakeup_close(&bulk->subflows[i].wakeup);
    }
}
