// A worker's decoding of requests, from a channel's ring to a stub of the driver. The input is a
// byte of `enum choice`, the call's number, and its arguments.
#include <sanitizer/lsan_interface.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz.h"
#include "os/shared_file.h"
#include "protocol/account.h"
#include "protocol/channel.h"
#include "worker/core/driver.h"
#include "worker/core/files.h"
#include "worker/core/status.h"
#include "worker/policy/guard/hooks.h"

#define FILE_BYTES (2 * PAGE_BYTES)
#define SEED_WORD_LIMIT 40

enum choice {
    DRIVER_SUCCEEDS = 1,
    CONFINED = 2 // so the checks on handles and addresses come before the driver
};

static struct channel_end client;
static struct channel_end worker;
static struct request request;
static int sent_file;
static bool driver_succeeds;
static bool driver_was_reached;
static volatile uint8_t sink;

static CUresult any_call(void)
{
    driver_was_reached = true;
    return driver_succeeds ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// For those whose success obliges the driver to fill something in.
static CUresult failing_call(void)
{
    driver_was_reached = true;
    return CUDA_ERROR_INVALID_VALUE;
}

static void touch(const void *bytes, size_t size)
{
    if (bytes && size)
        sink = *(const uint8_t *)bytes + ((const uint8_t *)bytes)[size - 1];
}

static CUresult launch(const CUlaunchConfig *config, CUfunction function, void **listed,
                       void **extra)
{
    (void)function;
    (void)listed; // only the kernel knows how many there are
    touch(config->attrs, config->numAttrs * sizeof *config->attrs);
    if (extra)
        touch(extra[1], *(size_t *)extra[3]);
    return any_call();
}

static CUresult load(CUmodule *module, const void *image, unsigned count, CUjit_option *options,
                     void **values)
{
    touch(module, sizeof(void *));
    touch(image, 1);
    touch(options, count * sizeof *options);
    touch(values, count * sizeof *values);
    return any_call();
}

// Only a confined worker answers for the host addresses that it passes on.
static CUresult copy(const void *to, const void *from, size_t size)
{
    touch(to, guard_is_on ? size : 0);
    touch(from, guard_is_on ? size : 0);
    return any_call();
}

// The driver owns the data from here on, and this one never ends an object.
static CUresult keep(CUuserObject *object, void *data)
{
    touch(object, sizeof(void *));
    if (driver_succeeds && guard_is_on)
        __lsan_ignore_object(data);
    return any_call();
}

// NOLINTNEXTLINE(*reserved-identifier,cert-dcl*): the linker's name
int __wrap_file_take(file_id id)
{
    return id ? dup(sent_file) : -1;
}

static void install_driver(void)
{
    struct driver *table = &driver_tables[LAYER_NATIVE][0];
    for (size_t i = 0; i < DRIVER_FUNCTIONS; i++)
        ((void **)table)[i] = (void *)any_call;
    table->cuGetExportTable = (void *)failing_call;
    table->cuLibraryLoadData = (void *)failing_call;
    table->cuLinkCreate_v2 = (void *)failing_call;
    table->cuLinkComplete = (void *)failing_call;
    table->cuFuncGetParamInfo = (void *)failing_call;
    table->cuKernelGetParamInfo = (void *)failing_call;
    table->cuLaunchKernelEx = launch;
    table->cuModuleLoadDataEx = load;
    table->cuMemcpy = table->cuMemcpyDtoD_v2 = (void *)copy;
    table->cuMemcpyAsync = (void *)copy;
    table->cuUserObjectCreate = (void *)keep;
    own_account->terms.confined = true;
    layers_start();
}

void fuzz_prepare(void)
{
    static const struct wait_policy wait;
    static struct status page;
    status = &page;
    install_driver();
    request_init(&request);
    sent_file = shared_file_create("sent", FILE_BYTES);
    int file = shared_file_create("channel", sizeof(struct channel_memory));
    REQUIRE(channel_open(&client, file, CHANNEL_ASKS, &wait));
    REQUIRE(channel_open(&worker, file, CHANNEL_ANSWERS, &wait));
}

static bool is_fuzzed(unsigned call)
{
    // These two change the address space, which here is the fuzzer's.
    return call < CALL_LIMIT && handlers[call] && call != CALL_cvMapHost &&
           call != CALL_cvUnmapHost;
}

// Returns whether the arguments were well formed.
static bool serve(uint16_t call, struct input arguments)
{
    struct message message;
    message_init(&message);
    put_value(&message, &(struct request_header){.call = call}, sizeof(struct request_header));
    put_value(&message, arguments.bytes, arguments.size);
    REQUIRE(channel_send(&client, &message));
    message_release(&message);
    REQUIRE(channel_receive(&worker, &message, sizeof(struct request_header)));
    struct input rest = {message.bytes + sizeof(struct request_header),
                         message.size - sizeof(struct request_header)};
    struct input exact = input_copy(&rest, rest.size);
    message_release(&message);

    request.in =
        (struct reader){(uint8_t *)exact.bytes, (uint8_t *)exact.bytes + exact.size, false};
    // Then all scratch memory comes from the heap, where its bounds are checked.
    request.scratch_used = sizeof request.scratch;
    driver_was_reached = false;
    CUresult result = handlers[call](&request);
    bool whole = request_is_whole(&request);
    REQUIRE(whole || result != CUDA_SUCCESS);
    REQUIRE(whole || !driver_was_reached || call == CALL_cvBatch || call == CALL_cvCallAndBatch);
    request_reset(&request);
    free((void *)exact.bytes);
    return whole;
}

static void choose(enum choice choice)
{
    driver_succeeds = choice & DRIVER_SUCCEEDS;
    guard_is_on = choice & CONFINED;
    driver = &driver_tables[guard_is_on ? LAYER_POLICIES : LAYER_NATIVE][0];
}

// For each call, the first row of absent pointers that it takes.
void fuzz_write_seeds(void)
{
    uint64_t words[SEED_WORD_LIMIT];
    choose(0);
    for (unsigned call = 0; call < CALL_LIMIT; call++) {
        if (!is_fuzzed(call))
            continue;
        size_t size = 0;
        memset(words, UINT8_MAX, sizeof words);
        while (size < sizeof words && !serve(call, (struct input){(uint8_t *)words, size}))
            size += sizeof *words;
        for (int fill = 0; fill < 2; fill++, memset(words, 0, sizeof words)) {
            seed_add_byte(DRIVER_SUCCEEDS | (fill ? CONFINED : 0));
            seed_add(&(uint16_t){call}, sizeof(uint16_t));
            seed_add(words, size);
            seed_end();
        }
    }
}

void fuzz_try(struct input input)
{
    static const uint64_t absent = BLOB_ABSENT;
    uint16_t call;
    choose(input_byte(&input));
    input_take(&input, &call, sizeof call);
    // A driver refuses a null output, and the stub cannot tell which arguments those are.
    driver_succeeds &= !memmem(input.bytes, input.size, &absent, sizeof absent);
    if (is_fuzzed(call) && input.size < CHANNEL_REQUEST_BYTES / 2)
        serve(call, input);
}
