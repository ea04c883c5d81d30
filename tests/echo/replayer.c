// Sends a worker the requests in a file, spoilt in the way that the first argument names.
//   cut       each request at every shorter length, and one word longer: all must be refused
//   altered   each word changed in several ways: the worker must answer every one
//   unknown   numbers that no call has
//   short, ragged, huge, follows   one header that cannot be right: the worker must end
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "caller/tap.h"
#include "os/shared_file.h"
#include "os/socket.h"
#include "protocol/call_traits.h"
#include "protocol/channel.h"
#include "protocol/control.h"
#include "protocol/cuda_api.h"
#include "protocol/greeting.h"

#define WORKER_ENDED (-1)
#define SHAPES_PER_CALL 6
#define WORD sizeof(uint64_t)

union request_bytes {
    struct request_header header;
    uint64_t words[TAPPED_BYTES_LIMIT / WORD + 1];
};

static int server;
static struct channel_end channel;
static size_t sent_count;

static _Noreturn void fail(const char *problem, const union request_bytes *request, size_t word)
{
    fprintf(stderr, "%s: %s, word %zu\n", problem, call_traits[request->header.call].name, word);
    exit(EXIT_FAILURE);
}

static bool worker_is_gone(void)
{
    return socket_peer_is_gone(server);
}

static bool connect_channel(void)
{
    static const struct wait_policy wait = {.peer_gone = worker_is_gone};
    static struct hello hello = {.service = SERVICE_CUDA};
    char problem[1200];
    int status_file;
    server = greeting_connect(&hello, &status_file, problem, sizeof problem);
    int file = shared_file_create("culvert-channel", sizeof(struct channel_memory));
    struct control control = {CONTROL_CHANNEL, 0};
    return server >= 0 && channel_open(&channel, file, CHANNEL_ASKS, &wait) &&
           socket_send(server, &control, sizeof control, file);
}

static void send_bytes(const union request_bytes *request, size_t size)
{
    ring_write(&channel.out, request, size);
    ring_align(&channel.out);
    sent_count++;
}

static int receive_result(void)
{
    struct message reply;
    message_init(&reply);
    bool answered = channel_receive(&channel, &reply, sizeof(struct reply_header));
    int result = answered ? ((struct reply_header *)reply.bytes)->result : WORKER_ENDED;
    message_release(&reply);
    return result;
}

// All are sent before the first reply is read, which saves a wake-up for each.
static void send_cut(union request_bytes request)
{
    size_t whole = request.header.size;
    for (size_t size = sizeof request.header; size <= whole + WORD; size += WORD) {
        request.header.size = size;
        if (size != whole)
            send_bytes(&request, size);
    }
    for (size_t size = sizeof request.header; size <= whole; size += WORD)
        if (receive_result() != CUDA_ERROR_INVALID_VALUE)
            fail("a request of the wrong length was not refused", &request, size / WORD);
}

// By design, the worker waits for any file that a request names, and trusts its host addresses.
static bool names_a_file_or_address(enum call_number call)
{
    return call == CALL_cvLoadModule || call == CALL_cvLoadLibrary || call == CALL_cvPrintGraph ||
           call == CALL_cvImportMemory || call == CALL_cvImportPool || call == CALL_cvMapHost ||
           call == CALL_cvUnmapHost || call == CALL_cvMirrorVariable || call == CALL_cvCopy;
}

static void send_altered(union request_bytes request)
{
    if (names_a_file_or_address(request.header.call))
        return;
    for (size_t at = sizeof request.header / WORD; at < request.header.size / WORD; at++) {
        uint64_t word = request.words[at];
        const uint64_t others[] = {0,           BLOB_ABSENT,
                                   word + 1,    word - 1,
                                   word + WORD, word + ((uint64_t)1 << 32),
                                   word / 2,    word + ((uint64_t)1 << 61)};
        for (size_t i = 0; i < COUNT_OF(others); i++) {
            request.words[at] = others[i];
            send_bytes(&request, request.header.size);
        }
        for (size_t i = 0; i < COUNT_OF(others); i++)
            if (receive_result() == WORKER_ENDED)
                fail("the worker ended", &request, at);
        request.words[at] = word;
    }
}

// Requests of one call and one size have the same shape, and a few shapes of each are enough.
static bool has_new_shape(const struct request_header *header)
{
    static uint32_t sizes[CALL_LIMIT][SHAPES_PER_CALL];
    uint32_t *seen = sizes[header->call];
    for (size_t i = 0; i < SHAPES_PER_CALL && seen[i] != header->size; i++)
        if (!seen[i])
            return (seen[i] = header->size);
    return false;
}

static void replay(const char *path, void (*spoil)(union request_bytes))
{
    static bool replayed[CALL_LIMIT];
    FILE *file = fopen(path, "r");
    union request_bytes request = {0};
    size_t calls = 0;
    while (file && fread(&request, sizeof request.header, 1, file) == 1) {
        size_t rest = request.header.size - sizeof request.header;
        if (fread(&request.header + 1, 1, rest, file) != rest)
            fail("the file ends inside a request", &request, 0);
        if (!has_new_shape(&request.header))
            continue;
        spoil(request);
        calls += !replayed[request.header.call];
        replayed[request.header.call] = true;
    }
    if (file)
        fclose(file);
    printf("%zu calls, %zu requests\n", calls, sent_count);
}

static int send_header(struct request_header header)
{
    send_bytes(&(union request_bytes){header}, sizeof header);
    return receive_result();
}

static bool header_is_handled(const char *way)
{
    const uint32_t size = sizeof(struct request_header);
    if (strcmp(way, "unknown") == 0) {
        const uint16_t numbers[] = {0, CALL_LIMIT, UINT16_MAX};
        bool refused = true;
        for (size_t i = 0; i < COUNT_OF(numbers); i++)
            refused &= send_header((struct request_header){.size = size, .call = numbers[i]}) ==
                       CUDA_ERROR_NOT_SUPPORTED;
        return refused;
    }
    struct request_header header = {.size = strcmp(way, "short") == 0    ? size - WORD
                                            : strcmp(way, "ragged") == 0 ? size + 1
                                            : strcmp(way, "huge") == 0   ? UINT32_MAX - WORD + 1
                                                                         : size,
                                    .call = CALL_cuProfilerStart,
                                    .follow_count = strcmp(way, "follows") == 0};
    return send_header(header) == WORKER_ENDED;
}

int main(int argc, char **argv)
{
    if (argc < 2 || !connect_channel())
        return EXIT_FAILURE;
    if (argc == 2)
        return header_is_handled(argv[1]) ? EXIT_SUCCESS : EXIT_FAILURE;
    replay(argv[2], strcmp(argv[1], "cut") == 0 ? send_cut : send_altered);
    return EXIT_SUCCESS;
}
