#include "net/link/reconnector.h"

#include "base/clock.h"

#define FIRST_BACK_OFF_NS (5 * NS_PER_MS)

void line_offer(struct line *line, struct transport *transport)
{
    struct transport *earlier = atomic_exchange(&line->offered, transport);
    if (earlier)
        earlier->close(earlier);
}

bool line_take_offer(struct line *line, const struct link_state *link_state, uint64_t position)
{
    if (!line->offered)
        return false;
    line_drop(line);
    line->transport = atomic_exchange(&line->offered, NULL);
    line->connected_at = clock_ns();
    line->ours = (struct greeting){.magic = LINK_MAGIC,
                                   .version = LINK_VERSION,
                                   .bulk_subflows = link_state->options.bulk_subflows,
                                   .grace_ns = link_state->options.grace_ns,
                                   .generation = line->ours.generation + 1,
                                   .position = position};
    line->ours_written = line->theirs_read = 0;
    return true;
}

// Both return false if the connection has ended.
static bool write_greeting(struct line *line)
{
    ssize_t moved = 1;
    while (moved > 0 && line->ours_written < sizeof line->ours) {
        moved = line->transport->write(line->transport, (char *)&line->ours + line->ours_written,
                                       sizeof line->ours - line->ours_written);
        line->ours_written += moved > 0 ? moved : 0;
    }
    return moved >= 0;
}

static bool read_greeting(struct line *line)
{
    ssize_t moved = 1;
    while (moved > 0 && line->theirs_read < sizeof line->theirs) {
        moved = line->transport->read(line->transport, (char *)&line->theirs + line->theirs_read,
                                      sizeof line->theirs - line->theirs_read);
        line->theirs_read += moved > 0 ? moved : 0;
    }
    return moved >= 0;
}

// Judges as much as has come, since another version's greeting may be shorter.
static bool is_acceptable(const struct line *line, struct link_state *link_state)
{
    const struct greeting *theirs = &line->theirs;
    if (line->theirs_read < offsetof(struct greeting, bulk_subflows))
        return true;
    if (theirs->magic == LINK_MAGIC && theirs->version != LINK_VERSION) {
        link_state_fail(link_state,
                        "the peer speaks version %u of the link format and this end version %u; "
                        "install the same release of culvert on both",
                        theirs->version, LINK_VERSION);
        return false;
    }
    if (theirs->magic != LINK_MAGIC ||
        (line->theirs_read == sizeof *theirs &&
         (!theirs->bulk_subflows || theirs->grace_ns < 0 || !theirs->generation))) {
        link_state_fail_on_garbage(link_state, "a malformed greeting");
        return false;
    }
    return true;
}

bool line_greet(struct line *line, struct link_state *link_state)
{
    bool open = write_greeting(line) && read_greeting(line);
    if (!is_acceptable(line, link_state) || !open) {
        line_drop(line);
        return false;
    }
    if (line_greeting_events(line))
        return false;
    // A connection that was adopted out of order. Its position is stale, and its dialler has left.
    if (line->theirs.generation <= line->peer_generation) {
        line_drop(line);
        return false;
    }
    line->peer_generation = line->theirs.generation;
    line->dial_at = line->back_off_ns = 0;
    return line->greeted = true;
}

short line_greeting_events(const struct line *line)
{
    return (line->ours_written < sizeof line->ours ? POLLOUT : 0) |
           (line->theirs_read < sizeof line->theirs ? POLLIN : 0);
}

void line_back_off(struct line *line, const struct link_state *link_state)
{
    line->back_off_ns =
        min_u64(max_u64(FIRST_BACK_OFF_NS, 2 * line->back_off_ns), link_state->ping_ns / 2);
    line->dial_at = clock_ns() + line->back_off_ns;
}

void line_drop(struct line *line)
{
    if (line->transport)
        line->transport->close(line->transport);
    line->transport = NULL;
    line->greeted = false;
}

void line_close(struct line *line)
{
    line_drop(line);
    line_offer(line, NULL);
}
