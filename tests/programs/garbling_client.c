// `garbling-client SEED` sends every call to a worker with arguments that cannot be right. The
// worker must refuse each one and go on. Prints how many calls it knew.
#include <stdio.h>
#include <stdlib.h>

#include "../random.h"
#include "raw_client.h"

#define ROUNDS 40
// No call has this many fields, and no length below adds up to them.
#define SURPLUS_WORDS 1001

static CUresult ask(unsigned call, const uint64_t *words, size_t count)
{
    raw_begin(call, NULL);
    put_value(&raw_request, words, count * sizeof *words);
    return raw_send();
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
    raw_connect();
    if (ask(CALL_cuInit, words, 1) != CUDA_SUCCESS)
        raw_fail("a good call was refused", CALL_cuInit);
    for (unsigned call = 0; call <= CALL_LIMIT; call++) {
        CUresult result = CUDA_SUCCESS;
        for (int round = 0; round < ROUNDS; round++) {
            for (size_t i = 0; i < SURPLUS_WORDS; i++)
                words[i] = plausible_word(&dice);
            result = ask(call, words, SURPLUS_WORDS);
            if (result != CUDA_ERROR_INVALID_VALUE && result != CUDA_ERROR_NOT_SUPPORTED)
                raw_fail("a garbled call was not refused", call);
        }
        known += result == CUDA_ERROR_INVALID_VALUE;
    }
    if (ask(CALL_cuInit, words, 0) != CUDA_ERROR_INVALID_VALUE)
        raw_fail("a call with too little was not refused", CALL_cuInit);
    if (ask(CALL_cuInit, &(uint64_t){0}, 1) != CUDA_SUCCESS)
        raw_fail("a good call was refused", CALL_cuInit);
    printf("%u\n", known);
}
