#include "net/link/message_flow.h"

#include "base/clock.h"

#define ACKNOWLEDGE_BYTES MIB  // consumed, before an acknowledgement goes out by itself
#define FLUSH_BYTES (64 * KIB) // committed, before they go out without link_advance()
#define READ_BYTES (128 * KIB)
#define READS_AT_ONCE 64

bool message_flow_has_room(const struct message_flow *message_flow)
{
    return message_flow->outbox.end - message_flow->outbox.start < ROOM_BYTES;
}

void message_flow_take_offer(struct message_flow *message_flow)
{
    if (line_take_offer(&message_flow->line, message_flow->link_state, message_flow->inbox.end))
        message_flow->connection = (struct message_flow_connection){.readable = true};
}

struct pollfd message_flow_watch(const struct message_flow *message_flow)
{
    const struct line *line = &message_flow->line;
    if (!line->transport)
        return (struct pollfd){.fd = -1};
    short events = POLLIN | (message_flow->connection.blocked ? POLLOUT : 0);
    return (struct pollfd){.fd = line->transport->socket,
                           .events = line->greeted ? events : line_greeting_events(line)};
}

static void add_notice(struct message_flow_connection *connection, enum frame_kind kind,
                       uint32_t detail, uint64_t value)
{
    connection->notices[connection->notice_bytes / sizeof(struct frame)] =
        (struct frame){kind, detail, value};
    connection->notice_bytes += sizeof(struct frame);
}

static void request_subflows(struct message_flow *message_flow)
{
    struct message_flow_connection *connection = &message_flow->connection;
    for (unsigned i = 0; i < message_flow->bulk->started; i++) {
        uint64_t request = message_flow->bulk->subflows[i].request;
        if (request > connection->requests[i]) {
            connection->requests[i] = request;
            add_notice(connection, FRAME_DIAL, i + 1, request - 1);
        }
    }
}

// Picks the next notices and the run of messages that follows them. False if there are neither.
static bool plan_writes(struct message_flow *message_flow)
{
    struct message_flow_connection *connection = &message_flow->connection;
    if (connection->farewell)
        return false;
    size_t run = 0;
    if (!message_flow->link_state->stopped)
        backlog_at(&message_flow->outbox, connection->written, &run);
    connection->run_end += run;
    if (run && connection->run_end == message_flow->outbox.end)
        connection->consumed =
            max_u64(connection->consumed, message_flow->consumed_in_last_message);

    connection->notice_bytes = connection->notice_bytes_written = 0;
    if (message_flow->must_ping ||
        message_flow->inbox.start - connection->consumed >= ACKNOWLEDGE_BYTES)
        add_notice(connection, FRAME_CONSUMED, 0, connection->consumed = message_flow->inbox.start);
    message_flow->must_ping = false;
    uint64_t landed = message_flow->link_state->incoming.finished;
    if (landed != connection->landed)
        add_notice(connection, FRAME_LANDED, 0, connection->landed = landed);
    if (!message_flow->link_state->options.dial)
        request_subflows(message_flow);
    if (message_flow->farewell && !run) {
        add_notice(connection, message_flow->farewell, 0, 0);
        connection->farewell = true;
    }
    return run || connection->notice_bytes;
}

static size_t write_some(struct message_flow *message_flow, const char *bytes, size_t size)
{
    ssize_t moved = message_flow->line.transport->write(message_flow->line.transport, bytes, size);
    message_flow->connection.blocked = moved == 0;
    if (moved < 0)
        message_flow->connection.unwritable = message_flow->connection.readable = true;
    if (moved <= 0)
        return 0;
    message_flow->spoke_at = clock_ns();
    return moved;
}

void message_flow_write(struct message_flow *message_flow)
{
    struct message_flow_connection *connection = &message_flow->connection;
    if (!message_flow->line.greeted || connection->unwritable)
        return;
    for (size_t moved = 1; moved;) {
        size_t size = connection->notice_bytes - connection->notice_bytes_written;
        if (size) {
            moved = write_some(
                message_flow, (char *)connection->notices + connection->notice_bytes_written, size);
            connection->notice_bytes_written += moved;
        } else if (connection->written < connection->run_end) {
            const char *bytes = backlog_at(&message_flow->outbox, connection->written, &size);
            moved = write_some(message_flow, bytes, connection->run_end - connection->written);
            connection->written += moved;
        } else if (!plan_writes(message_flow)) {
            return;
        }
    }
}

void message_flow_commit(struct message_flow *message_flow, size_t size)
{
    char *space = backlog_space(&message_flow->outbox);
    size_t span = message_span(size);
    *(struct frame *)space = (struct frame){FRAME_MESSAGE, size, message_flow->inbox.start};
    memset(space + sizeof(struct frame) + size, 0, span - sizeof(struct frame) - size);
    if (!backlog_append(&message_flow->outbox, span, 0)) {
        link_state_fail_on_memory(message_flow->link_state);
        return;
    }
    message_flow->consumed_in_last_message = message_flow->inbox.start;
    if (!message_flow->connection.blocked &&
        message_flow->outbox.end - message_flow->connection.written >= FLUSH_BYTES)
        message_flow_write(message_flow);
}

// Like the functions below, it returns NULL, or what is wrong with the frame.
static const char *take_consumed(struct message_flow *message_flow, uint64_t position)
{
    if (position > message_flow->connection.run_end)
        return "an acknowledgement of messages that were never sent";
    bool had_room = message_flow_has_room(message_flow);
    backlog_release(&message_flow->outbox, min_u64(position, message_flow->connection.written));
    message_flow->news |= !had_room && message_flow_has_room(message_flow);
    return NULL;
}

static const char *take_request(struct message_flow *message_flow, const struct frame *frame)
{
    const struct link_options *options = &message_flow->link_state->options;
    if (!options->dial || !frame->detail || frame->detail > options->bulk_subflows)
        return "a request for a connection that cannot be made";
    struct bulk_subflow *subflow = &message_flow->bulk->subflows[frame->detail - 1];
    message_flow->bulk->needed = true;
    subflow->request = frame->value + 1;
    wakeup_signal(&subflow->wakeup);
    return NULL;
}

static const char *take_frame(struct message_flow *message_flow, const struct frame *frame)
{
    switch (frame->kind) {
    case FRAME_MESSAGE:
    case FRAME_CONSUMED:
        return take_consumed(message_flow, frame->value);
    case FRAME_LANDED:
        return transfers_confirm(&message_flow->link_state->outgoing, frame->value)
                   ? NULL
                   : "an acknowledgement of bulk data that was never sent";
    case FRAME_DIAL:
        return take_request(message_flow, frame);
    case FRAME_GOODBYE:
        message_flow->peer_said_goodbye = message_flow->peer_has_left = true;
        return NULL;
    case FRAME_ABORT:
        link_state_fail(message_flow->link_state,
                        "the peer ended the session after an error, which its log names");
        message_flow->peer_has_left = true;
        return NULL;
    default:
        return "an unknown kind of frame";
    }
}

static const char *check_message(const struct message_flow *message_flow, const struct frame *frame,
                                 size_t kept)
{
    if (!frame->detail || frame->detail > LINK_MESSAGE_LIMIT)
        return "a message of an impossible size";
    if (message_flow->inbox.end + kept - message_flow->inbox.start > ROOM_BYTES + SLACK_BYTES)
        return "more messages than there is room for";
    return NULL;
}

// Takes the whole frames among the first `filled` bytes of the inbox's space. Messages stay there,
// and close up over the notices, so that those cannot pile up.
static void take_frames(struct message_flow *message_flow, size_t filled)
{
    char *space = backlog_space(&message_flow->inbox);
    size_t kept = 0, at = 0;
    const char *garbage = NULL;
    while (filled - at >= sizeof(struct frame) && !message_flow->peer_has_left) {
        const struct frame *frame = (const struct frame *)(space + at);
        bool is_message = frame->kind == FRAME_MESSAGE;
        if (is_message && (garbage = check_message(message_flow, frame, kept)))
            break;
        size_t span = message_span(is_message ? frame->detail : 0);
        if (span > filled - at || (garbage = take_frame(message_flow, frame)))
            break;
        if (is_message && kept != at)
            memmove(space + kept, space + at, span);
        kept += is_message ? span : 0;
        at += span;
    }
    if (kept != at)
        memmove(space + kept, space + at, filled - at);
    message_flow->connection.unfinished = filled - at;
    message_flow->news |= kept > 0;
    bool stored = backlog_append(&message_flow->inbox, kept, filled - at);
    if (!stored)
        link_state_fail_on_memory(message_flow->link_state);
    if (garbage)
        link_state_fail_on_garbage(message_flow->link_state, garbage);
    if (garbage || !stored || message_flow->peer_has_left)
        message_flow->connection.deaf = true;
}

static void greet(struct message_flow *message_flow)
{
    struct line *line = &message_flow->line;
    if (!line_greet(line, message_flow->link_state))
        return;
    if (!backlog_is_boundary(&message_flow->outbox, line->theirs.position)) {
        link_state_fail_on_garbage(message_flow->link_state,
                                   "a position at which no message starts");
        line_drop(line);
        return;
    }
    if (!message_flow->agreed)
        link_state_agree(message_flow->link_state, &line->theirs);
    message_flow->must_ping = message_flow->agreed; // the last acknowledgement may have been lost
    message_flow->agreed = true;
    message_flow->heard_at = message_flow->spoke_at = clock_ns();
    message_flow->connection.written = message_flow->connection.run_end = line->theirs.position;
    message_flow_write(message_flow);
}

// The rest of a large message is read by itself, so that little has to move to the next block.
static size_t next_read_size(const struct message_flow *message_flow)
{
    size_t unfinished = message_flow->connection.unfinished, size = READ_BYTES;
    const struct frame *frame = (const struct frame *)backlog_space(&message_flow->inbox);
    if (unfinished >= sizeof *frame)
        size = max_u64(size, message_span(frame->detail) - unfinished);
    return min_u64(size, BACKLOG_SPACE - unfinished);
}

void message_flow_read(struct message_flow *message_flow)
{
    struct message_flow_connection *connection = &message_flow->connection;
    struct line *line = &message_flow->line;
    connection->readable = false;
    if (!line->transport)
        return;
    if (!line->greeted)
        greet(message_flow);
    for (int i = 0; i < READS_AT_ONCE && line->greeted && !connection->deaf; i++) {
        char *space = backlog_space(&message_flow->inbox) + connection->unfinished;
        ssize_t moved = line->transport->read(line->transport, space, next_read_size(message_flow));
        connection->readable = moved > 0;
        if (moved < 0 || (!moved && connection->unwritable))
            line_drop(line);
        if (moved <= 0)
            return;
        message_flow->heard_at = clock_ns();
        take_frames(message_flow, connection->unfinished + moved);
        // The next read would most likely be empty, and a message is waiting for the owner.
        if (message_flow->news && (size_t)moved < PAGE_BYTES)
            return;
    }
}
