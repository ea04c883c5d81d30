#include "net/gateway/common/session.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/clock.h"
#include "os/futex_fd.h"
#include "protocol/greeting.h"

#define IDLE_SPIN_NS (2 * NS_PER_MS)
#define SPIN_BESIDE_BULK_NS (100 * NS_PER_US) // encryption needs the cores more
#define SHORTEST_SLEEP_NS (50 * NS_PER_US)
#define SHORT_SLEEP_NS (2 * NS_PER_MS)
#define LONG_SLEEP_NS (100 * NS_PER_MS)
#define IDLE_SHARE 16 // a sleep lasts about this share of the quiet before it

struct link *session_link;

static struct side *side;
static char failure[sizeof(struct welcome)];
static bool over;
static bool is_receiving;
static bool looks_again_soon;

void session_finish(void)
{
    over = true;
}

void session_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (!over)
        vsnprintf(failure, sizeof failure, format, arguments);
    va_end(arguments);
    over = true;
}

bool session_is_over(void)
{
    return over;
}

static bool receive_all(void)
{
    bool any = false;
    size_t size;
    is_receiving = true;
    for (const struct packet *packet; !over && (packet = link_peek(session_link, &size));) {
        if (!session_expect(size >= sizeof *packet, "too short") ||
            !side->receive(packet, size - sizeof *packet))
            break;
        link_consume(session_link);
        any = true;
    }
    is_receiving = false;
    if (link_peer_said_goodbye(session_link))
        session_finish();
    else if (link_failure(session_link))
        session_fail("%s", link_failure(session_link));
    return any;
}

bool session_await_room(void)
{
    while (!over && !link_has_room(session_link)) {
        struct pollfd peer = {.fd = side->socket, .events = POLLRDHUP};
        link_advance(session_link, &peer, 1, LONG_SLEEP_NS);
        receive_all();
        if (peer.revents)
            session_finish();
    }
    return !over;
}

void *session_compose(struct packet header, size_t capacity)
{
    assert(!is_receiving && link_has_room(session_link));
    struct packet *packet = link_compose(session_link, sizeof header + capacity);
    *packet = header;
    return packet->payload;
}

void session_commit(size_t payload_size)
{
    link_commit(session_link, sizeof(struct packet) + payload_size);
}

void session_send(struct packet header, const void *payload, size_t size)
{
    if (!session_await_room())
        return;
    void *room = session_compose(header, size);
    if (size)
        memcpy(room, payload, size);
    session_commit(size);
}

void session_exchange(void)
{
    session_keep_alive();
    receive_all();
}

void session_keep_alive(void)
{
    link_advance(session_link, NULL, 0, 0);
}

void session_look_again_soon(void)
{
    looks_again_soon = true;
}

static void wait_for_news(int64_t longest_ns)
{
    if (longest_ns)
        futex_fd_arm();
    struct pollfd watched[] = {{.fd = side->socket, .events = POLLIN},
                               {.fd = futex_fd(), .events = POLLIN}};
    link_advance(session_link, watched, COUNT_OF(watched), longest_ns);
    if (watched[0].revents)
        side->read_socket();
    if (watched[1].revents)
        futex_fd_clear();
}

const char *session_run(struct link *link, struct side *own_side)
{
    session_link = link;
    side = own_side;
    const int64_t spin_ns = spinning_pays() ? IDLE_SPIN_NS : 0;
    for (int64_t last_news = clock_ns(); !over;) {
        looks_again_soon = false;
        bool news = receive_all();
        news |= !over && side->send();
        if (news)
            last_news = clock_ns();
        int64_t quiet = clock_ns() - last_news;
        int64_t sleep = (int64_t)min_u64(SHORTEST_SLEEP_NS + quiet / IDLE_SHARE,
                                         looks_again_soon ? SHORT_SLEEP_NS : LONG_SLEEP_NS);
        bool spins = quiet < spin_ns && (quiet < SPIN_BESIDE_BULK_NS || !link_carries_bulk(link));
        if (!over)
            wait_for_news(news || spins ? 0 : sleep);
    }
    return failure;
}
