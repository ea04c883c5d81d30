// The gateway beside the client, to which it is a worker.
#include <linux/futex.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/handle_map.h"
#include "net/gateway/client_side/memory.h"
#include "net/gateway/common/channels.h"
#include "net/gateway/common/images.h"
#include "net/gateway/common/mail.h"
#include "net/gateway/common/roles.h"
#include "net/gateway/common/session.h"
#include "os/futex_fd.h"
#include "os/shared_file.h"
#include "os/socket.h"
#include "protocol/control.h"

#define DESCRIPTOR_BIAS 2 // so that neither -1 nor 0 is stored as a null pointer
#define READER_TIMEOUT_S 10

static struct side side;
static const struct hello *hello;
static bool hello_was_sent;
static bool was_welcomed;
static bool client_is_exiting;
static struct remote_page *page;
static struct ring commands;
static uint64_t commands_seen;
static struct handle_map files; // by id, until their commands come

static void read_socket(void)
{
    struct control control;
    int file;
    if (hello->service == SERVICE_CONTROL ||
        !socket_receive(side.socket, &control, sizeof control, &file)) {
        session_finish();
    } else if (control.kind == CONTROL_EXITING) {
        client_is_exiting = true;
    } else if (control.kind == CONTROL_FILE) {
        if (!handle_map_put(&files, control.number, (void *)((intptr_t)file + DESCRIPTOR_BIAS)))
            session_fail("the gateway ran out of memory");
    } else {
        bool asks = control.kind == CONTROL_CHANNEL;
        uint64_t number = asks ? control.number : CALLBACK_CHANNEL;
        channels_add(number, file, asks ? CHANNEL_ASKS : CHANNEL_ANSWERS);
        session_send((struct packet){PACKET_CHANNEL, (uint32_t)number}, NULL, 0);
        close(file);
    }
}

// The client sent it before the command.
static int take_file(uint64_t id)
{
    void *stored;
    while (!(stored = handle_map_take(&files, id)) && !session_is_over())
        read_socket();
    return stored ? (int)((intptr_t)stored - DESCRIPTOR_BIAS) : -1;
}

static bool obey_commands(void)
{
    if (!page)
        return false;
    uint64_t before = commands.position;
    commands_seen = counter_read(&page->command_counters.written);
    for (struct memory_command command;
         commands.position + sizeof command <= commands_seen && !session_is_over();) {
        ring_read(&commands, &command, sizeof command);
        bool is_image = command.kind == COMMAND_IMAGE || command.kind == COMMAND_WEIGHTS;
        int file = command.kind == COMMAND_MAP || is_image ? take_file(command.argument) : -1;
        if (is_image)
            images_offer(&command, file, page);
        else if (command.kind == COMMAND_FORGET_WEIGHTS)
            session_send((struct packet){.kind = PACKET_FORGET_WEIGHTS}, NULL, 0);
        else
            client_memory_obey(&command, file);
        if (file >= 0)
            close(file);
    }
    page->commands_obeyed = commands.position;
    return commands.position != before;
}

static void announce_exit(void)
{
    session_send((struct packet){.kind = PACKET_EXITING}, NULL, 0);
    session_keep_alive();
    page->exit_is_announced = true;
}

// The look at the channels comes first, so that the requests it finds have all their commands
// ahead.
static bool send_news(void)
{
    if (!hello_was_sent) {
        session_send((struct packet){.kind = PACKET_HELLO}, hello, sizeof *hello);
        return hello_was_sent = true;
    }
    if (client_is_exiting && page && !page->exit_is_announced)
        announce_exit();
    bool starts_work = channels_look();
    client_memory_catch_up();
    bool any = obey_commands();
    any |= client_memory_send(starts_work);
    any |= images_send_wanted(page);
    any |= channels_send();
    return mail_send() || any;
}

static bool start_page(int file, const void *status, size_t size)
{
    static const struct wait_policy unused; // only commands that are there are read
    if (size != sizeof page->status || !(page = shared_file_map(file, 0, sizeof *page)))
        return false;
    memcpy(&page->status, status, size);
    heartbeat_start(&page->status);
    client_memory_start(page);
    commands = (struct ring){
        &page->command_counters, page->commands, sizeof page->commands, 0, 0, &unused};
    return futex_watch_start(&page->command_counters.written, &commands_seen, 0);
}

static void welcome_client(const struct packet *packet, size_t size)
{
    const struct welcome *welcome = (const void *)packet->payload;
    if (!session_expect(!was_welcomed && size >= sizeof *welcome, "the welcome"))
        return;
    if (welcome->refusal[0]) {
        session_fail("%.*s", (int)sizeof welcome->refusal, welcome->refusal);
        return;
    }
    if (hello->service == SERVICE_CONTROL) {
        struct timeval limit = {.tv_sec = READER_TIMEOUT_S};
        setsockopt(side.socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
        was_welcomed = true;
        greeting_admit(side.socket, -1);
        return;
    }
    bool is_cuda = hello->service == SERVICE_CUDA;
    int file =
        shared_file_create("culvert-gateway", is_cuda ? sizeof *page : sizeof(struct mailbox));
    was_welcomed = file >= 0 && (is_cuda ? start_page(file, welcome + 1, size - sizeof *welcome)
                                         : mail_start(file, true));
    if (was_welcomed)
        greeting_admit(side.socket, file);
    else
        session_fail("its gateway cannot make shared memory or a thread; see `culvert doctor`");
    if (file >= 0)
        close(file);
}

static void pass_on_answer(const struct packet *packet, size_t size)
{
    if (session_expect(was_welcomed && hello->service == SERVICE_CONTROL, "an answer") &&
        (!size || !socket_send(side.socket, packet->payload, size, -1)))
        session_finish();
}

static void update_status(const struct packet *packet, size_t size)
{
    const struct status_changes *changes = (const void *)packet->payload;
    if (!session_expect(page && size == sizeof *changes, "a status"))
        return;
    page->status.poisoned_call = changes->poisoned_call;
    page->status.poison = changes->poison;
    page->status.faulted = changes->faulted;
    page->status.has_output = changes->has_output;
    page->status.waits_for_room = changes->waits_for_room;
    page->status.channel_limit = changes->channel_limit;
}

// Anything that the program can see may tell it that a download has finished. Fences wait apart.
static bool shows_progress(uint32_t kind)
{
    return kind == PACKET_CHANNEL_BYTES || kind == PACKET_CHANGES || kind == PACKET_WRITE;
}

static bool receive(const struct packet *packet, size_t size)
{
    if (shows_progress(packet->kind) && !client_memory_catch_up())
        return false;
    switch (packet->kind) {
    case PACKET_WELCOME:
        welcome_client(packet, size);
        break;
    case PACKET_ANSWER:
        pass_on_answer(packet, size);
        break;
    case PACKET_STATUS:
        update_status(packet, size);
        break;
    case PACKET_CHANNEL_BYTES:
    case PACKET_CHANNEL_CREDIT:
    case PACKET_TAKEN:
        channels_receive(packet, size);
        break;
    case PACKET_MAIL:
        mail_receive(packet, size);
        break;
    case PACKET_IMAGE_ANSWER:
        images_receive_answer(packet);
        break;
    case PACKET_WRITE:
    case PACKET_BULK:
    case PACKET_CHANGES:
    case PACKET_FENCE:
        return client_memory_receive(packet, size);
    default:
        session_expect(false, "an unknown kind");
    }
    return true;
}

int relay_client_side(struct link *link, int client, const struct hello *clients_hello,
                      const char *server)
{
    side = (struct side){client, receive, send_news, read_socket};
    hello = clients_hello;
    const char *failure = session_run(link, &side);
    if (!was_welcomed)
        greeting_refuse(client, "%s", *failure ? failure : "it ended the session; see its log");
    if (page)
        snprintf(
            page->loss, sizeof page->loss,
            "this process's GPU state at %s is gone: %s; check the network and the server's log, "
            "and start the program again",
            server, *failure ? failure : "the worker that held it has ended");
    if (page)
        page->status.heartbeat |= FUTEX_OWNER_DIED;
    shutdown(client, SHUT_RDWR);
    return EXIT_SUCCESS;
}
