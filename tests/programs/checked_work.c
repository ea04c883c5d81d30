// checked-work SEED BYTES idle|busy|lingering: takes that much of the GPU, computes a checked
// result and says "ready". When its input ends it does so once more, and prints how often it did. A
// busy one goes on computing in between. A lingering one stops itself at the very end of its exit.
#include <cuda.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "../random.h"
#include "kernels_ptx.h"

#define WORDS 1024
#define LAUNCHES 4
#define EXIT_CALL_FAILED 10
#define EXIT_WRONG_RESULT 11
#define OK(call) check(call, #call)

static struct random dice;
static CUfunction add_to_each;
static uint32_t *pinned;

static void check(CUresult result, const char *call)
{
    if (result) {
        fprintf(stderr, "%s gave %d\n", call, result);
        exit(EXIT_CALL_FAILED);
    }
}

static void compute(CUdeviceptr words)
{
    uint32_t given[WORDS];
    uint32_t count = WORDS;
    uint32_t added = 0;
    random_fill(&dice, given, sizeof given);
    OK(cuMemcpyHtoD(words, given, sizeof given));
    for (int i = 0; i < LAUNCHES; i++) {
        uint32_t amount = (uint32_t)random_word(&dice);
        void *arguments[] = {&words, &count, &amount};
        OK(cuLaunchKernel(add_to_each, 1, 1, 1, WORDS, 1, 1, 0, NULL, arguments, NULL));
        added += amount;
    }
    OK(cuMemcpyDtoHAsync(pinned, words, sizeof given, NULL));
    OK(cuStreamSynchronize(NULL));
    for (size_t i = 0; i < WORDS; i++) {
        if (pinned[i] != given[i] + added) {
            fprintf(stderr, "word %zu is wrong\n", i);
            exit(EXIT_WRONG_RESULT);
        }
    }
}

// Streams are flushed after all destructors have run.
static ssize_t stop_at_flush(void *cookie, const char *bytes, size_t size)
{
    (void)cookie;
    (void)bytes;
    raise(SIGSTOP);
    return (ssize_t)size;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return EXIT_FAILURE;
    dice.state = strtoull(argv[1], NULL, 10);
    size_t bytes = strtoull(argv[2], NULL, 10);
    int pause_ms = strcmp(argv[3], "busy") == 0 ? 2 : -1;
    if (strcmp(argv[3], "lingering") == 0)
        fputc(0, fopencookie(NULL, "w", (cookie_io_functions_t){.write = stop_at_flush}));
    CUcontext context;
    CUmodule module;
    CUdeviceptr words;
    size_t room;
    size_t total;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    OK(cuModuleLoadData(&module, KERNELS_PTX));
    OK(cuModuleGetFunction(&add_to_each, module, "add_to_each"));
    OK(cuMemAllocHost((void **)&pinned, WORDS * sizeof *pinned));
    OK(cuMemGetInfo(&room, &total));
    OK(cuMemAlloc(&words, bytes));
    compute(words);
    printf("ready %zu\n", room);
    fflush(stdout);
    unsigned rounds = 1;
    for (int ended = 0; !ended; rounds++) {
        ended = poll(&(struct pollfd){0, POLLIN, 0}, 1, pause_ms);
        OK(cuMemFree(words)); // so that a kill may find the quota being changed
        OK(cuMemAlloc(&words, bytes));
        compute(words);
    }
    printf("%u\n", rounds);
    return EXIT_SUCCESS;
}
