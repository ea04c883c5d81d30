#include "client/rpc/connection.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "client/state/address_space.h"
#include "client/state/state.h"
#include "os/shared_file.h"
#include "os/socket.h"
#include "protocol/greeting.h"
#include "tables/symbols.h"

#define EXIT_TIMEOUT_NS (200 * NS_PER_MS)
#define EXIT_POLL_US 100
#define GREETING_PAUSE_NS NS_PER_S // the runtime looks up hundreds of functions before cuInit

struct connection connection = {.refusal = CUDA_ERROR_NOT_INITIALIZED};

// Guards what follows, and is taken before the state lock.
static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static int server = -1;
static struct hello hello;
static char problem[1200];
static bool start_tried;
static CUresult start_result;

static void disconnect(void)
{
    if (server >= 0)
        close(server);
    server = -1;
}

// The worker belongs to the parent. As natively, a child forked after cuInit cannot use CUDA.
static void leave_to_parent(void)
{
    start_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    disconnect();
    if (!start_tried)
        return;
    state_mutex = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
    connection.refusal = start_result = CUDA_ERROR_NOT_INITIALIZED;
    this_thread.channel = NULL;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, leave_to_parent);
}

static bool greet(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    hello.service = SERVICE_CUDA;
    address_space_hold(&hello);
    hello_list_variables(hello.environment);
    int status_file;
    server = greeting_connect(&hello, &status_file, problem, sizeof problem);
    if (server < 0)
        return false;
    connection.remote = shared_file_map(status_file, 0, sizeof *connection.remote);
    const struct status *status = connection.remote
                                      ? &connection.remote->status
                                      : shared_file_map(status_file, 0, sizeof *status);
    close(status_file);
    if (status) {
        connection.status = status;
    } else {
        strcpy(problem, "the server sent no shared memory; it must run on this machine's kernel");
        disconnect();
    }
    return status;
}

const struct status *connection_greet(void)
{
    static int64_t next_greeting;
    pthread_mutex_lock(&start_lock);
    if (server < 0 && !start_tried && clock_ns() >= next_greeting && !greet())
        next_greeting = clock_ns() + GREETING_PAUSE_NS;
    const struct status *status = connection.status;
    pthread_mutex_unlock(&start_lock);
    return status;
}

// Programs set CUDA variables after asking for the version, and the worker must start with them.
static bool variables_changed(void)
{
    static char now[HELLO_ENVIRONMENT_BYTES];
    hello_list_variables(now);
    return memcmp(now, hello.environment, sizeof now) != 0;
}

static CUresult start(CUresult (*initialise)(void))
{
    if (server >= 0 && (variables_changed() || socket_peer_is_gone(server)))
        disconnect();
    if (server < 0 && !greet()) {
        log_once(LOG_ERROR, "%s", problem);
        return CUDA_ERROR_NO_DEVICE;
    }
    start_tried = true;
    const char *blocking = getenv("CUDA_LAUNCH_BLOCKING");
    connection.shortcuts =
        !setting_flag(SETTING_SYNC, false) && !(blocking && strtol(blocking, NULL, 10));
    return initialise();
}

CUresult connection_start(CUresult (*initialise)(void))
{
    pthread_mutex_lock(&start_lock);
    if (!start_tried)
        start_result = start(initialise);
    CUresult result = start_result;
    pthread_mutex_unlock(&start_lock);
    return result;
}

bool connection_worker_is_gone(void)
{
    if (connection.status->waits_for_room)
        log_once(LOG_WARN,
                 "this program was moved off the GPU, and waits until the GPU has room for it");
    return (connection.status->heartbeat & FUTEX_OWNER_DIED) || socket_peer_is_gone(server);
}

CUresult connection_lose(void)
{
    const char *loss =
        !connection.remote ? "the worker that held this process's GPU state has ended; see the "
                             "server's log, and start the program again"
        : *connection.remote->loss
            ? connection.remote->loss
            : "the gateway that carried this process's calls, culvert-gateway on this machine, has "
              "ended; "
              "look for what killed it, such as a lack of memory, and start the program again";
    log_once(LOG_ERROR, "%.*s", (int)sizeof connection.remote->loss, loss);
    CUresult running = CUDA_SUCCESS;
    atomic_compare_exchange_strong(&connection.refusal, &running, CUDA_ERROR_DEVICE_UNAVAILABLE);
    return CUDA_ERROR_DEVICE_UNAVAILABLE;
}

CUresult connection_explain_failure(void)
{
    CUresult poison = connection.status->poison;
    if (!poison)
        return connection_lose();
    unsigned call = connection.status->poisoned_call;
    const char *name = call < CALL_LIMIT ? call_traits[call].name : NULL;
    const char *error = error_name_of(poison);
    log_once(LOG_ERROR,
             "a queued %s failed with %s, so no later call runs; set CULVERT_SYNC=1 to get the "
             "error from the call itself",
             name ? name : "call", error ? error : "an unknown error");
    return poison;
}

bool connection_send(enum control_kind kind, uint64_t number, int file)
{
    struct control control = {kind, number};
    return socket_send(server, &control, sizeof control, file);
}

file_id connection_send_file(int file)
{
    static _Atomic file_id last;
    file_id id = ++last;
    return file >= 0 && connection_send(CONTROL_FILE, id, file) ? id : 0;
}

int connection_receive_file(void)
{
    struct control control;
    int file;
    return socket_receive(server, &control, sizeof control, &file) ? file : -1;
}

// The end of a container kills the gateway before its goodbye, and the server would take that for
// an outage. This is only a notice, since later destructors may still call the driver.
__attribute__((destructor)) static void announce_exit(void)
{
    if (!connection.remote || connection.refusal || !connection_send(CONTROL_EXITING, 0, -1))
        return;
    int64_t deadline = clock_ns() + EXIT_TIMEOUT_NS;
    while (!connection.remote->exit_is_announced && clock_ns() < deadline)
        usleep(EXIT_POLL_US);
}
