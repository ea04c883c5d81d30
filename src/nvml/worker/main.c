// culvert-nvml-worker: answers one client's NVML queries. The manager starts it.
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "nvml/mailbox.h"
#include "nvml/worker/driver.h"
#include "nvml/worker/pids.h"
#include "nvml/worker_calls.h"
#include "os/shared_file.h"
#include "os/socket.h"
#include "os/thread.h"
#include "protocol/account.h"
#include "protocol/greeting.h"
#include "sandbox/sandbox.h"

#define SPIN_NS (200 * NS_PER_US) // monitors ask in bursts
#define LONGEST_MARGIN_NS (3 * NS_PER_MS)

static int client_socket;

// On its own thread, so that the worker ends even if NVML is stuck.
static void *end_with_client(void *unused)
{
    (void)unused;
    struct pollfd watch = {.fd = client_socket, .events = POLLRDHUP};
    while (poll(&watch, 1, -1) < 0 && errno == EINTR)
        ;
    _exit(EXIT_SUCCESS);
}

// Monitors also ask at a steady pace, and a wake-up costs several times a reading. So this wakes a
// little before the last pause has gone by again, and polls.
static void await_call(struct futex_counter *asked, uint64_t turn, const struct wait_policy *wait)
{
    static int64_t last_pause;
    if (counter_poll(asked, turn, wait, NULL))
        return;
    int64_t began = clock_ns();
    int64_t margin = (int64_t)min_u64(last_pause / 8, LONGEST_MARGIN_NS);
    struct wait_policy expectant = *wait;
    expectant.spin_ns = wait->spin_ns ? 2 * margin : 0;
    if (expectant.spin_ns && !counter_sleep(asked, turn, last_pause - margin))
        counter_wake(asked); // or the client would make a system call for a sleeper
    counter_await(asked, turn, &expectant, NULL);
    last_pause = clock_ns() - began;
}

static _Noreturn void serve(struct mailbox *mailbox)
{
    static struct request request;
    static struct message arguments;
    request_init(&request);
    message_init(&arguments);
    struct wait_policy wait = {.spin_ns = spinning_pays() ? SPIN_NS : 0, .gives_way = true};
    thread_wake_promptly();
    for (uint64_t turn = 1;; turn++) {
        await_call(&mailbox->asked, turn, &wait);
        uint32_t number = mailbox_read(mailbox, &arguments);
        request.in = reader_of(&arguments, 0);
        request.in.failed = arguments.failed;
        nvmlReturn_t outcome = serve_call(number, &request);
        if (!mailbox_fits(&request.reply)) {
            log_once(LOG_WARN, "NVML call %u asked for more than the %zu MiB that a reply can hold",
                     number, MAILBOX_CAPACITY / MIB);
            message_release(&request.reply);
            outcome = NVML_ERROR_MEMORY;
        }
        mailbox_write(mailbox, outcome, &request.reply);
        counter_raise(&mailbox->answered, turn);
        request_reset(&request);
    }
}

// A refusal is the client's to report, so it is no abnormal end here. Exit handlers, such as a
// sanitizer's, may need more than a confined process has.
static _Noreturn void refuse(const char *before, const char *cause, const char *after)
{
    greeting_refuse(client_socket, "%s%s%s", before, cause, after);
    _exit(EXIT_SUCCESS);
}

int main(int argc, char **argv)
{
    if (argc != 5 || strcmp(argv[1], "--driver") != 0 || strcmp(argv[3], "--nvml") != 0 ||
        !own_account_open()) {
        log_error("this program is started by the server; use `culvert serve`");
        return EXIT_FAILURE;
    }
    pids_prepare();
    struct problem problem;
    const char *cuda = getenv("CUDA_VISIBLE_DEVICES") ? argv[2] : NULL; // needed only to read that
    bool is_confined = confine(&own_account->terms, cuda, argv[4], &problem);

    static struct hello hello;
    if (!socket_receive(WORKER_MANAGER_FD, &hello, sizeof hello, &client_socket) ||
        client_socket < 0)
        _exit(EXIT_FAILURE);
    close(WORKER_MANAGER_FD);
    if (!is_confined)
        refuse("", problem.text, "");
    if (!driver_open(argv[4], argv[2]))
        refuse("the server cannot load NVML: ", dlerror(), "; run `culvert doctor` there");
    pids_open();
    int file = shared_file_create("culvert-nvml", sizeof(struct mailbox));
    struct mailbox *mailbox = file < 0 ? NULL : shared_file_map(file, 0, sizeof *mailbox);
    if (!mailbox || !thread_start("watch-client", end_with_client, NULL))
        refuse("its worker cannot start: ", strerror(errno), "; run `culvert doctor` there");
    greeting_admit(client_socket, file);
    close(file);
    serve(mailbox);
}
