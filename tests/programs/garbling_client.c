// `garbling-client SEED` sends every call to a worker with arguments that cannot be right. The
// worker must refuse each one and go on. Prints how many calls it knew.
#include <stdio.h>
#include <stdlib.h>

#include "../random.h"
#include "call_numbers.h"
#include "wire/control.h"
#include "wire/cuda_api.h"
#include "wire/greeting.h"
#include "wire/lane.h"
#include "wire/shared_file.h"
#include "wire/socket.h"

#define ROUNDS 40
// No call has this many fields, and no length below adds up to them.
#define SURPLUS_WORDS 1001

static int connection;
static struct lane_end lane;

static bool worker_is_gone(void)
{
    return socket_peer_is_gone(connection);
}

static _Noreturn void fail(const char *what, unsigned call)
{
    fprintf(stderr, "%s (call %u)\n", what, call);
    exit(1);
}

static void connect_lane(void)
{
    static const struct patience patience = {.peer_gone = worker_is_gone};
    static struct hello hello = {.service = SERVICE_CUDA};
    struct control control = {CONTROL_LANE, 0};
    char problem[1000];
    int status_file;
    connection = greeting_connect(&hello, &status_file, problem, sizeof problem);
    if (connection < 0)
        fail(problem, 0);
    int file = shared_file_create("lane", sizeof(struct lane_memory));
    if (!lane_open(&lane, file, LANE_ASKS, &patience) ||
        !socket_send(connection, &control, sizeof control, file))
        fail("cannot open a lane", 0);
}

static CUresult ask(unsigned call, const uint64_t *words, size_t count)
{
    struct message message;
    struct request_header header = {.call = (uint16_t)call};
    message_init(&message);
    put_value(&message, &header, sizeof header);
    put_value(&message, words, count * sizeof *words);
    bool sent = lane_send(&lane, &message);
    message_release(&message);
    if (!sent || !lane_receive(&lane, &message, sizeof(struct reply_header)))
        fail("the worker ended", call);
    CUresult result = ((struct reply_header *)message.bytes)->result;
    message_release(&message);
    return result;
}

// Mostly the sizes of real parameters, so that decoding gets some way in.
static uint64_t plausible_word(struct random *dice)
{
    static const uint64_t usual[] = {0,
                                     1,
                                     2,
                                     4,
                                     8,
                                     16,
                                     BLOB_ABSENT,
                                     BLOB_ABSENT,
                                     UINT32_MAX,
                                     INT32_MAX,
                                     1ULL << 63,
                                     sizeof(CUlaunchConfig),
                                     sizeof(CUlaunchAttribute),
                                     sizeof(CUDA_KERNEL_NODE_PARAMS),
                                     sizeof(CUDA_MEMCPY3D),
                                     sizeof(CUgraphNodeParams),
                                     sizeof(CUctxCreateParams)};
    return random_below(dice, 4) ? usual[random_below(dice, COUNT_OF(usual))]
                                 : random_size(dice, 8);
}

int main(int argc, char **argv)
{
    static uint64_t words[SURPLUS_WORDS];
    struct random dice = {argc > 1 ? strtoull(argv[1], NULL, 10) : 0};
    unsigned known = 0;
    connect_lane();
    if (ask(CALL_cuInit, words, 1) != CUDA_SUCCESS)
        fail("a good call was refused", CALL_cuInit);
    for (unsigned call = 0; call <= CALL_LIMIT; call++) {
        CUresult result = CUDA_SUCCESS;
        for (int round = 0; round < ROUNDS; round++) {
            for (size_t i = 0; i < SURPLUS_WORDS; i++)
                words[i] = plausible_word(&dice);
            result = ask(call, words, SURPLUS_WORDS);
            if (result != CUDA_ERROR_INVALID_VALUE && result != CUDA_ERROR_NOT_SUPPORTED)
                fail("a garbled call was not refused", call);
        }
        known += result == CUDA_ERROR_INVALID_VALUE;
    }
    if (ask(CALL_cuInit, words, 0) != CUDA_ERROR_INVALID_VALUE)
        fail("a call with too little was not refused", CALL_cuInit);
    if (ask(CALL_cuInit, &(uint64_t){0}, 1) != CUDA_SUCCESS)
        fail("a good call was refused", CALL_cuInit);
    printf("%u\n", known);
}
