// A worker serves one client process, and ends when its connection does.
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "os/socket.h"
#include "protocol/account.h"
#include "protocol/channel.h"
#include "sandbox/sandbox.h"
#include "worker/api/callbacks.h"
#include "worker/api/codecs.h"
#include "worker/channels.h"
#include "worker/core/address_space.h"
#include "worker/core/driver.h"
#include "worker/core/environment.h"
#include "worker/core/files.h"
#include "worker/core/output.h"
#include "worker/core/status.h"
#include "worker/policy/quota/quota.h"
#include "worker/policy/suspend/suspend.h"

#define EXIT_USAGE 2
#define THREAD_SLACK 16
#define THREAD_CHECK_MS 100

static char refusal[sizeof((struct welcome){0}).refusal];

// Returns the status page's file, or -1 with the cause in `refusal`.
static int prepare(const char *driver_path, const struct hello *hello)
{
    if (refusal[0])
        return -1;
    if (!address_space_confine(hello)) {
        snprintf(refusal, sizeof refusal,
                 "its worker cannot reserve address space; start it with `ulimit -v unlimited`, "
                 "with /proc mounted and vm.legacy_va_layout=0");
        return -1;
    }
    environment_adopt(hello);
    const char *problem = driver_load(driver_path);
    if (problem) {
        snprintf(refusal, sizeof refusal,
                 "it cannot load the GPU's driver (%s); install NVIDIA's driver there, or use "
                 "--sim for the simulated one",
                 problem);
        return -1;
    }
    layers_start();
    int status_file = status_create();
    if (status_file < 0)
        snprintf(refusal, sizeof refusal, "its worker cannot make shared memory: %m");
    else
        output_capture();
    return status_file;
}

static int prepare_warm(const char *driver_path)
{
    static const struct hello assumed = {.service = SERVICE_CUDA};
    int status_file = prepare(driver_path, &assumed);
    CUresult result = status_file < 0 ? CUDA_SUCCESS : contexts_warm_up();
    if (result)
        snprintf(refusal, sizeof refusal, "the driver gave error %d", result);
    if (refusal[0]) {
        log_warn("the server cannot keep a warm worker: %s", refusal);
        _exit(EXIT_FAILURE);
    }
    socket_send(WORKER_MANAGER_FD, "r", 1, -1);
    return status_file;
}

static bool obey(const struct control *control, int file)
{
    if (control->kind == CONTROL_FILE) {
        file_arrived(control->number, file);
        return true;
    }
    if (control->kind == CONTROL_SLOW_FILES)
        files_expect_delays();
    bool done = control->kind == CONTROL_SLOW_FILES ||
                (control->kind == CONTROL_CHANNEL
                     ? channel_add(control->number, file)
                     : control->kind == CONTROL_CALLBACK_CHANNEL && callbacks_connect(file));
    if (file >= 0)
        close(file);
    return done;
}

static _Noreturn void abandon(const char *cause)
{
    log_error("a worker is ending: %s", cause);
    _exit(EXIT_FAILURE);
}

// Near the limit, it looks now and then whether the tenant's other workers have made room.
static void await_control(int client, unsigned channels)
{
    while (host_offer_channels(channels) < THREAD_SLACK &&
           poll(&(struct pollfd){client, POLLIN, 0}, 1, THREAD_CHECK_MS) == 0)
        ;
}

// Ends with _exit: the driver's exit handlers would wait for work that nobody wants any more.
static _Noreturn void serve(int client)
{
    files_start(client);
    channels_start();
    struct control control;
    unsigned channels = 0;
    for (int file; socket_receive(client, &control, sizeof control, &file);) {
        if (!obey(&control, file))
            abandon("it cannot open a channel; check `ulimit -u` and -n");
        channels += control.kind == CONTROL_CHANNEL;
        if (control.kind == CONTROL_CHANNEL &&
            host_offer_channels(channels) < -(int64_t)CHANNEL_LIMIT / 8)
            abandon("its client starts threads far past its tenant's `threads`");
        if (status->channel_limit < channels + THREAD_SLACK)
            await_control(client, channels);
    }
    own_account->is_ending = true;
    sandbox_leave();
    _exit(EXIT_SUCCESS);
}

int main(int argc, char **argv)
{
    bool warm = argc == 4 && strcmp(argv[3], "--warm") == 0;
    if (argc != 3 + warm || strcmp(argv[1], "--driver") != 0 || !own_account_open()) {
        log_error("only `culvert serve` starts this program");
        return EXIT_USAGE;
    }
    struct problem problem;
    if (!confine(&own_account->terms, argv[2], quota_locate_nvml(argv[2]), &problem))
        snprintf(refusal, sizeof refusal, "%s", problem.text);
    quota_locate_nvml(sandbox_path_to(argv[2])); // a reload may bring a quota later
    int status_file = warm ? prepare_warm(argv[2]) : -1;

    static struct hello hello;
    int client;
    if (!socket_receive(WORKER_MANAGER_FD, &hello, sizeof hello, &client) || client < 0 ||
        !hello_is_valid(&hello))
        _exit(EXIT_SUCCESS);
    if (!warm)
        status_file = prepare(argv[2], &hello);
    if (status_file < 0) {
        greeting_refuse(client, "%s", refusal);
        _exit(EXIT_SUCCESS);
    }
    quota_open_slot();
    host_offer_channels(0);
    suspension_start(argv[2], handlers);
    greeting_admit(client, status_file);
    close(status_file);
    serve(client);
}
