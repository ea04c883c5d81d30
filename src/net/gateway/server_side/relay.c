// The gateway beside the worker, to which it is a client. It trusts neither of its peers.
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "net/gateway/common/channels.h"
#include "net/gateway/common/image_cache.h"
#include "net/gateway/common/images.h"
#include "net/gateway/common/mail.h"
#include "net/gateway/common/roles.h"
#include "net/gateway/common/session.h"
#include "net/gateway/server_side/memory.h"
#include "os/shared_file.h"
#include "os/socket.h"

#define PROGRESS_PAUSE_NS NS_PER_MS
#define ANSWER_LINGER_NS (30 * NS_PER_S)

static struct side side;
static const struct server_side_options *options;
static enum service service; // zero before the hello
static bool was_welcomed;
static bool client_is_exiting;
static const struct status *status;
static int64_t leave_at = NEVER;

// If the worker is gone, its socket will say so.
static void tell_worker(enum control_kind kind, uint64_t number, int file)
{
    struct control control = {kind, number};
    socket_send(side.socket, &control, sizeof control, file);
    if (file >= 0)
        close(file);
}

static void hand_over(uint64_t id, int file)
{
    tell_worker(CONTROL_FILE, id, file);
}

static void pass_on_welcome(const struct welcome *welcome, int file)
{
    if (!welcome->refusal[0] && service == SERVICE_CUDA)
        was_welcomed = (status = shared_file_map(file, 0, sizeof *status));
    else if (!welcome->refusal[0])
        was_welcomed = service == SERVICE_CONTROL || mail_start(file, false);
    if (!was_welcomed && !welcome->refusal[0])
        session_fail("it cannot map its worker's shared memory");
    if (!session_await_room())
        return;
    size_t size = sizeof *welcome + (status ? sizeof *status : 0);
    struct welcome *copy = session_compose((struct packet){.kind = PACKET_WELCOME}, size);
    *copy = *welcome;
    if (status) {
        memcpy(copy + 1, status, sizeof *status);
        tell_worker(CONTROL_SLOW_FILES, 0, -1);
    }
    session_commit(size);
    if (!was_welcomed)
        session_finish();
}

// The client's gateway ends the session, so that a slow link is not cut short of the last bytes.
static void pass_on_answer(void)
{
    if (!session_await_room())
        return;
    void *room = session_compose((struct packet){.kind = PACKET_ANSWER}, PACKET_PAYLOAD_BYTES);
    ssize_t got = recv(side.socket, room, PACKET_PAYLOAD_BYTES, 0);
    session_commit(got > 0 ? (size_t)got : 0);
    if (got > 0)
        return;
    close(side.socket);
    side.socket = -1;
    leave_at = clock_ns() + ANSWER_LINGER_NS;
}

// After its welcome a worker sends nothing that can cross, so anything more is its end.
static void read_socket(void)
{
    struct welcome welcome;
    int file = -1;
    if (!was_welcomed && socket_receive(side.socket, &welcome, sizeof welcome, &file))
        pass_on_welcome(&welcome, file);
    else if (was_welcomed && service == SERVICE_CONTROL)
        pass_on_answer();
    else
        session_finish();
    if (file >= 0)
        close(file);
}

static void ask_for_worker(const struct packet *packet, size_t size)
{
    const struct hello *hello = (const void *)packet->payload;
    if (!session_expect(!service && size == sizeof *hello &&
                            hello->preamble.magic == PROTOCOL_MAGIC &&
                            hello->preamble.version == PROTOCOL_VERSION && hello_is_valid(hello),
                        "the hello"))
        return;
    service = hello->service;
    if ((side.socket = options->ask_for_worker(hello)) < 0)
        session_fail("the manager has ended");
}

static void add_channel(uint32_t number)
{
    bool for_callbacks = number == CALLBACK_CHANNEL;
    int file = shared_file_create("culvert-channel", sizeof(struct channel_memory));
    channels_add(number, file, for_callbacks ? CHANNEL_ASKS : CHANNEL_ANSWERS);
    tell_worker(for_callbacks ? CONTROL_CALLBACK_CHANNEL : CONTROL_CHANNEL, number, file);
}

static bool receive_for_cuda(const struct packet *packet, size_t size)
{
    switch (packet->kind) {
    case PACKET_CHANNEL:
        add_channel(packet->number);
        return true;
    case PACKET_CHANNEL_BYTES:
    case PACKET_CHANNEL_CREDIT:
        channels_receive(packet, size);
        return true;
    case PACKET_EXITING:
        client_is_exiting = true;
        link_expect_end(session_link);
        return true;
    case PACKET_FORGET_WEIGHTS:
        image_cache_empty(IMAGE_WEIGHTS);
        return true;
    case PACKET_IMAGE_OFFER:
    case PACKET_IMAGE:
        return images_receive(packet, size);
    case PACKET_MAP:
    case PACKET_FLAG:
    case PACKET_UNMAP:
    case PACKET_EXPOSE:
    case PACKET_WATCH:
    case PACKET_RELEASE:
    case PACKET_WRITE:
    case PACKET_BULK:
    case PACKET_CHANGES:
        return server_memory_receive(packet, size);
    default:
        session_expect(false, "an unknown kind");
        return true;
    }
}

static bool receive(const struct packet *packet, size_t size)
{
    if (packet->kind == PACKET_HELLO)
        ask_for_worker(packet, size);
    else if (packet->kind == PACKET_MAIL)
        mail_receive(packet, size);
    else if (session_expect(status, "a call before the welcome"))
        return receive_for_cuda(packet, size);
    return true;
}

static bool send_status(void)
{
    static struct status_changes sent;
    struct status_changes now = {.poison = status->poison};
    now.poisoned_call = status->poisoned_call; // which is written first
    now.faulted = status->faulted;
    now.has_output = status->has_output;
    now.waits_for_room = status->waits_for_room;
    now.channel_limit = status->channel_limit;
    bool changed = memcmp(&now, &sent, sizeof now) != 0;
    if (changed)
        session_send((struct packet){.kind = PACKET_STATUS}, &now, sizeof now);
    sent = now;
    return changed;
}

// Only a program that polls needs it between replies.
static bool send_progress(void)
{
    static int64_t due;
    int64_t now = clock_ns();
    if (now < due && !channels_have_chosen())
        return false;
    due = now + PROGRESS_PAUSE_NS;
    return channels_send_progress();
}

// The look at the channels comes first, so that the replies it finds have all their effects ahead.
static bool send_news(void)
{
    if (leave_at != NEVER && clock_ns() > leave_at)
        session_finish();
    if (!status)
        return mail_send();
    bool any = server_memory_send(channels_look());
    any |= images_answer_and_collect();
    any |= send_progress();
    any |= send_status();
    return channels_send() || any;
}

int relay_server_side(struct link *link, const struct server_side_options *own_options)
{
    side = (struct side){-1, receive, send_news, read_socket};
    options = own_options;
    images_start(hand_over);
    server_memory_start(tell_worker);
    if (options->cache_folder)
        image_cache_open(options->cache_folder);
    const char *failure = session_run(link, &side);
    if (*failure && !client_is_exiting)
        log_warn("a remote client's session has ended: %s", failure);
    if (side.socket >= 0)
        close(side.socket);
    return EXIT_SUCCESS;
}
