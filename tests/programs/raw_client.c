#include "raw_client.h"

#include <stdio.h>
#include <stdlib.h>

#include "os/shared_file.h"
#include "os/socket.h"
#include "protocol/control.h"
#include "protocol/greeting.h"

struct message raw_request;
struct reader raw_reply;

static int connection;
static struct channel_end channel;

static bool worker_is_gone(void)
{
    return socket_peer_is_gone(connection);
}

void raw_fail(const char *what, unsigned call)
{
    fprintf(stderr, "%s (call %u)\n", what, call);
    exit(1);
}

void raw_connect(void)
{
    static const struct wait_policy wait = {.peer_gone = worker_is_gone};
    static struct hello hello = {.service = SERVICE_CUDA};
    struct control control = {CONTROL_CHANNEL, 0};
    char problem[1000];
    int status_file;
    connection = greeting_connect(&hello, &status_file, problem, sizeof problem);
    if (connection < 0)
        raw_fail(problem, 0);
    int file = shared_file_create("channel", sizeof(struct channel_memory));
    if (!channel_open(&channel, file, CHANNEL_ASKS, &wait) ||
        !socket_send(connection, &control, sizeof control, file))
        raw_fail("cannot open a channel", 0);
    message_init(&raw_request);
}

file_id raw_send_file(int file)
{
    static file_id last;
    struct control control = {CONTROL_FILE, ++last};
    if (!socket_send(connection, &control, sizeof control, file))
        raw_fail("cannot send a file", 0);
    return last;
}

void raw_begin(unsigned call, CUcontext context)
{
    struct request_header header = {.call = (uint16_t)call, .context = (uintptr_t)context};
    message_release(&raw_request);
    put_value(&raw_request, &header, sizeof header);
}

CUresult raw_send(void)
{
    unsigned call = ((struct request_header *)raw_request.bytes)->call;
    bool sent = channel_send(&channel, &raw_request);
    message_release(&raw_request);
    if (!sent || !channel_receive(&channel, &raw_request, sizeof(struct reply_header)))
        raw_fail("the worker ended", call);
    raw_reply = reader_of(&raw_request, sizeof(struct reply_header));
    return ((struct reply_header *)raw_request.bytes)->result;
}
