#include "link/trunk.h"

#include "base/clock.h"

#define ACKNOWLEDGE_BYTES MIB  // consumed, before an acknowledgement goes out by itself
#define FLUSH_BYTES (64 * KIB) // committed, before they go out without link_advance()
#define READ_BYTES (128 * KIB)
#define READS_AT_ONCE 64

bool trunk_has_room(const struct trunk *trunk)
{
    return trunk->outbox.end - trunk->outbox.start < ROOM_BYTES;
}

void trunk_take_offer(struct trunk *trunk)
{
    if (line_take_offer(&trunk->line, trunk->hub, trunk->inbox.end))
        trunk->connection = (struct trunk_connection){.readable = true};
}

struct pollfd trunk_watch(const struct trunk *trunk)
{
    const struct line *line = &trunk->line;
    if (!line->conduit)
        return (struct pollfd){.fd = -1};
    short events = POLLIN | (trunk->connection.blocked ? POLLOUT : 0);
    return (struct pollfd){.fd = line->conduit->socket,
                           .events = line->greeted ? events : line_greeting_events(line)};
}

static void add_notice(struct trunk_connection *connection, enum frame_kind kind, uint32_t detail,
                       uint64_t value)
{
    connection->notices[connection->notice_bytes / sizeof(struct frame)] =
        (struct frame){kind, detail, value};
    connection->notice_bytes += sizeof(struct frame);
}

static void request_strands(struct trunk *trunk)
{
    struct trunk_connection *connection = &trunk->connection;
    for (unsigned i = 0; i < trunk->bulk->started; i++) {
        uint64_t request = trunk->bulk->strands[i].request;
        if (request > connection->requests[i]) {
            connection->requests[i] = request;
            add_notice(connection, FRAME_DIAL, i + 1, request - 1);
        }
    }
}

// Picks the next notices and the run of messages that follows them. False if there are neither.
static bool plan_writes(struct trunk *trunk)
{
    struct trunk_connection *connection = &trunk->connection;
    if (connection->farewell)
        return false;
    size_t run = 0;
    if (!trunk->hub->stopped)
        backlog_at(&trunk->outbox, connection->written, &run);
    connection->run_end += run;
    if (run && connection->run_end == trunk->outbox.end)
        connection->consumed = larger(connection->consumed, trunk->consumed_in_last_message);

    connection->notice_bytes = connection->notice_bytes_written = 0;
    if (trunk->must_ping || trunk->inbox.start - connection->consumed >= ACKNOWLEDGE_BYTES)
        add_notice(connection, FRAME_CONSUMED, 0, connection->consumed = trunk->inbox.start);
    trunk->must_ping = false;
    uint64_t landed = trunk->hub->incoming.finished;
    if (landed != connection->landed)
        add_notice(connection, FRAME_LANDED, 0, connection->landed = landed);
    if (!trunk->hub->options.dial)
        request_strands(trunk);
    if (trunk->farewell && !run) {
        add_notice(connection, trunk->farewell, 0, 0);
        connection->farewell = true;
    }
    return run || connection->notice_bytes;
}

static size_t write_some(struct trunk *trunk, const char *bytes, size_t size)
{
    ssize_t moved = trunk->line.conduit->write(trunk->line.conduit, bytes, size);
    trunk->connection.blocked = moved == 0;
    if (moved < 0)
        trunk->connection.unwritable = trunk->connection.readable = true;
    if (moved <= 0)
        return 0;
    trunk->spoke_at = clock_ns();
    return moved;
}

void trunk_write(struct trunk *trunk)
{
    struct trunk_connection *connection = &trunk->connection;
    if (!trunk->line.greeted || connection->unwritable)
        return;
    for (size_t moved = 1; moved;) {
        size_t size = connection->notice_bytes - connection->notice_bytes_written;
        if (size) {
            moved = write_some(
                trunk, (char *)connection->notices + connection->notice_bytes_written, size);
            connection->notice_bytes_written += moved;
        } else if (connection->written < connection->run_end) {
            const char *bytes = backlog_at(&trunk->outbox, connection->written, &size);
            moved = write_some(trunk, bytes, connection->run_end - connection->written);
            connection->written += moved;
        } else if (!plan_writes(trunk)) {
            return;
        }
    }
}

void trunk_commit(struct trunk *trunk, size_t size)
{
    char *space = backlog_space(&trunk->outbox);
    size_t span = message_span(size);
    *(struct frame *)space = (struct frame){FRAME_MESSAGE, size, trunk->inbox.start};
    memset(space + sizeof(struct frame) + size, 0, span - sizeof(struct frame) - size);
    if (!backlog_append(&trunk->outbox, span, 0)) {
        hub_fail_on_memory(trunk->hub);
        return;
    }
    trunk->consumed_in_last_message = trunk->inbox.start;
    if (!trunk->connection.blocked && trunk->outbox.end - trunk->connection.written >= FLUSH_BYTES)
        trunk_write(trunk);
}

// Like the functions below, it returns NULL, or what is wrong with the frame.
static const char *take_consumed(struct trunk *trunk, uint64_t position)
{
    if (position > trunk->connection.run_end)
        return "an acknowledgement of messages that were never sent";
    bool had_room = trunk_has_room(trunk);
    backlog_release(&trunk->outbox, smaller(position, trunk->connection.written));
    trunk->news |= !had_room && trunk_has_room(trunk);
    return NULL;
}

static const char *take_request(struct trunk *trunk, const struct frame *frame)
{
    const struct link_options *options = &trunk->hub->options;
    if (!options->dial || !frame->detail || frame->detail > options->bulk_strands)
        return "a request for a connection that cannot be made";
    struct bulk_strand *strand = &trunk->bulk->strands[frame->detail - 1];
    trunk->bulk->needed = true;
    strand->request = frame->value + 1;
    bell_ring(&strand->bell);
    return NULL;
}

static const char *take_frame(struct trunk *trunk, const struct frame *frame)
{
    switch (frame->kind) {
    case FRAME_MESSAGE:
    case FRAME_CONSUMED:
        return take_consumed(trunk, frame->value);
    case FRAME_LANDED:
        return transfers_confirm(&trunk->hub->outgoing, frame->value)
                   ? NULL
                   : "an acknowledgement of bulk data that was never sent";
    case FRAME_DIAL:
        return take_request(trunk, frame);
    case FRAME_GOODBYE:
        trunk->peer_said_goodbye = trunk->peer_has_left = true;
        return NULL;
    case FRAME_ABORT:
        hub_fail(trunk->hub, "the peer ended the session after an error, which its log names");
        trunk->peer_has_left = true;
        return NULL;
    default:
        return "an unknown kind of frame";
    }
}

static const char *check_message(const struct trunk *trunk, const struct frame *frame, size_t kept)
{
    if (!frame->detail || frame->detail > LINK_MESSAGE_LIMIT)
        return "a message of an impossible size";
    if (trunk->inbox.end + kept - trunk->inbox.start > ROOM_BYTES + SLACK_BYTES)
        return "more messages than there is room for";
    return NULL;
}

// Takes the whole frames among the first `filled` bytes of the inbox's space. Messages stay there,
// and close up over the notices, so that those cannot pile up.
static void take_frames(struct trunk *trunk, size_t filled)
{
    char *space = backlog_space(&trunk->inbox);
    size_t kept = 0, at = 0;
    const char *garbage = NULL;
    while (filled - at >= sizeof(struct frame) && !trunk->peer_has_left) {
        const struct frame *frame = (const struct frame *)(space + at);
        bool is_message = frame->kind == FRAME_MESSAGE;
        if (is_message && (garbage = check_message(trunk, frame, kept)))
            break;
        size_t span = message_span(is_message ? frame->detail : 0);
        if (span > filled - at || (garbage = take_frame(trunk, frame)))
            break;
        if (is_message && kept != at)
            memmove(space + kept, space + at, span);
        kept += is_message ? span : 0;
        at += span;
    }
    if (kept != at)
        memmove(space + kept, space + at, filled - at);
    trunk->connection.unfinished = filled - at;
    trunk->news |= kept > 0;
    bool stored = backlog_append(&trunk->inbox, kept, filled - at);
    if (!stored)
        hub_fail_on_memory(trunk->hub);
    if (garbage)
        hub_fail_on_garbage(trunk->hub, garbage);
    if (garbage || !stored || trunk->peer_has_left)
        trunk->connection.deaf = true;
}

static void greet(struct trunk *trunk)
{
    struct line *line = &trunk->line;
    if (!line_greet(line, trunk->hub))
        return;
    if (!backlog_is_boundary(&trunk->outbox, line->theirs.position)) {
        hub_fail_on_garbage(trunk->hub, "a position at which no message starts");
        line_drop(line);
        return;
    }
    if (!trunk->agreed)
        hub_agree(trunk->hub, &line->theirs);
    trunk->must_ping = trunk->agreed; // the last acknowledgement may have been lost
    trunk->agreed = true;
    trunk->heard_at = trunk->spoke_at = clock_ns();
    trunk->connection.written = trunk->connection.run_end = line->theirs.position;
    trunk_write(trunk);
}

// The rest of a large message is read by itself, so that little has to move to the next block.
static size_t next_read_size(const struct trunk *trunk)
{
    size_t unfinished = trunk->connection.unfinished, size = READ_BYTES;
    const struct frame *frame = (const struct frame *)backlog_space(&trunk->inbox);
    if (unfinished >= sizeof *frame)
        size = larger(size, message_span(frame->detail) - unfinished);
    return smaller(size, BACKLOG_SPACE - unfinished);
}

void trunk_read(struct trunk *trunk)
{
    struct trunk_connection *connection = &trunk->connection;
    struct line *line = &trunk->line;
    connection->readable = false;
    if (!line->conduit)
        return;
    if (!line->greeted)
        greet(trunk);
    for (int i = 0; i < READS_AT_ONCE && line->greeted && !connection->deaf; i++) {
        char *space = backlog_space(&trunk->inbox) + connection->unfinished;
        ssize_t moved = line->conduit->read(line->conduit, space, next_read_size(trunk));
        connection->readable = moved > 0;
        if (moved < 0 || (!moved && connection->unwritable))
            line_drop(line);
        if (moved <= 0)
            return;
        trunk->heard_at = clock_ns();
        take_frames(trunk, connection->unfinished + moved);
        // The next read would most likely be empty, and a message is waiting for the owner.
        if (trunk->news && (size_t)moved < PAGE_BYTES)
            return;
    }
}
