#include "link/line.h"

#include "base/clock.h"

#define FIRST_BACK_OFF_NS (5 * NS_PER_MS)

void line_offer(struct line *line, struct conduit *conduit)
{
    struct conduit *earlier = atomic_exchange(&line->offered, conduit);
    if (earlier)
        earlier->close(earlier);
}

bool line_take_offer(struct line *line, const struct hub *hub, uint64_t position)
{
    if (!line->offered)
        return false;
    line_drop(line);
    line->conduit = atomic_exchange(&line->offered, NULL);
    line->connected_at = clock_ns();
    line->ours = (struct greeting){.magic = LINK_MAGIC,
                                   .version = LINK_VERSION,
                                   .bulk_strands = hub->options.bulk_strands,
                                   .grace_ns = hub->options.grace_ns,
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
        moved = line->conduit->write(line->conduit, (char *)&line->ours + line->ours_written,
                                     sizeof line->ours - line->ours_written);
        line->ours_written += moved > 0 ? moved : 0;
    }
    return moved >= 0;
}

static bool read_greeting(struct line *line)
{
    ssize_t moved = 1;
    while (moved > 0 && line->theirs_read < sizeof line->theirs) {
        moved = line->conduit->read(line->conduit, (char *)&line->theirs + line->theirs_read,
                                    sizeof line->theirs - line->theirs_read);
        line->theirs_read += moved > 0 ? moved : 0;
    }
    return moved >= 0;
}

// Judges as much as has come, since another version's greeting may be shorter.
static bool is_acceptable(const struct line *line, struct hub *hub)
{
    const struct greeting *theirs = &line->theirs;
    if (line->theirs_read < offsetof(struct greeting, bulk_strands))
        return true;
    if (theirs->magic == LINK_MAGIC && theirs->version != LINK_VERSION) {
        hub_fail(hub,
                 "the peer speaks version %u of the link format and this end version %u; "
                 "install the same release of culvert on both",
                 theirs->version, LINK_VERSION);
        return false;
    }
    if (theirs->magic != LINK_MAGIC ||
        (line->theirs_read == sizeof *theirs &&
         (!theirs->bulk_strands || theirs->grace_ns < 0 || !theirs->generation))) {
        hub_fail_on_garbage(hub, "a malformed greeting");
        return false;
    }
    return true;
}

bool line_greet(struct line *line, struct hub *hub)
{
    bool open = write_greeting(line) && read_greeting(line);
    if (!is_acceptable(line, hub) || !open) {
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

void line_back_off(struct line *line, const struct hub *hub)
{
    line->back_off_ns = smaller(larger(FIRST_BACK_OFF_NS, 2 * line->back_off_ns), hub->ping_ns / 2);
    line->dial_at = clock_ns() + line->back_off_ns;
}

void line_drop(struct line *line)
{
    if (line->conduit)
        line->conduit->close(line->conduit);
    line->conduit = NULL;
    line->greeted = false;
}

void line_close(struct line *line)
{
    line_drop(line);
    line_offer(line, NULL);
}
