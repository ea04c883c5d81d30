#include "nvml/client/connection.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "nvml/client_calls.h"
#include "nvml/mailbox.h"
#include "os/shared_file.h"
#include "os/socket.h"
#include "protocol/greeting.h"

#define SPIN_NS (2 * NS_PER_MS) // longer than most queries take

// The lock guards everything below. It is recursive, since a call may have to initialise first.
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int worker_socket = -1;
static struct mailbox *mailbox; // null when there is no worker
static uint64_t calls_made;
static struct wait_policy wait;
static bool worker_is_initialised;
static bool failure_was_logged;
static unsigned initial_flags;
static _Atomic unsigned initialisations; // nvmlInit less nvmlShutdown; read without the lock too

// Returns what `leave` needs. A thread that was cancelled in between would keep the lock for good.
static int enter(void)
{
    int cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    pthread_mutex_lock(&lock);
    return cancel_state;
}

static void leave(int cancel_state)
{
    pthread_mutex_unlock(&lock);
    pthread_setcancelstate(cancel_state, NULL);
}

static void disconnect(void)
{
    if (mailbox)
        munmap(mailbox, sizeof *mailbox);
    if (worker_socket >= 0)
        close(worker_socket);
    mailbox = NULL;
    worker_socket = -1;
    worker_is_initialised = false;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

static void after_fork_in_child(void)
{
    disconnect();
    lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP; // its owner had another id
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static bool worker_is_gone(void)
{
    return socket_peer_is_gone(worker_socket);
}

static bool connect_to_worker(void)
{
    static struct hello hello = {.service = SERVICE_NVML};
    char problem[1000] = "the server sent no shared memory; see its log";
    int file;
    hello_list_variables(hello.environment); // they decide the order of the GPUs
    worker_socket = greeting_connect(&hello, &file, problem, sizeof problem);
    if (worker_socket >= 0 && file >= 0) {
        mailbox = shared_file_map(file, 0, sizeof *mailbox);
        close(file);
    }
    if (!mailbox) {
        if (!failure_was_logged) // monitors try again and again
            log_error("NVML: %s", problem);
        failure_was_logged = true;
        disconnect();
        return false;
    }
    failure_was_logged = false;
    calls_made = 0;
    wait =
        (struct wait_policy){.spin_ns = spinning_pays() ? SPIN_NS : 0, .peer_gone = worker_is_gone};
    return true;
}

// After a fork or the loss of a worker, the next call starts another. Device handles stay valid.
static nvmlReturn_t prepare_worker(bool anytime)
{
    if (!anytime && !initialisations)
        return NVML_ERROR_UNINITIALIZED;
    if (!mailbox && !connect_to_worker())
        return NVML_ERROR_DRIVER_NOT_LOADED;
    if (anytime || worker_is_initialised)
        return NVML_SUCCESS;
    nvmlReturn_t outcome = rpc_nvmlInitWithFlags(initial_flags);
    worker_is_initialised = outcome == NVML_SUCCESS;
    return outcome;
}

static nvmlReturn_t ask_worker(struct call *call, uint32_t number)
{
    mailbox_write(mailbox, number, &call->message);
    counter_raise(&mailbox->asked, ++calls_made);
    if (!counter_await(&mailbox->answered, calls_made, &wait, NULL)) {
        log_error("NVML: the worker has ended; see the server's log. The next call reconnects");
        disconnect();
        return NVML_ERROR_GPU_IS_LOST;
    }
    nvmlReturn_t outcome = mailbox_read(mailbox, &call->message);
    if (call->message.failed)
        return NVML_ERROR_MEMORY;
    call->reply = reader_of(&call->message, 0);
    return outcome;
}

nvmlReturn_t call_exchange(struct call *call, uint32_t number, const char *name, bool anytime)
{
    call->reply = (struct reader){.failed = true};
    int cancel_state = enter();
    nvmlReturn_t outcome = prepare_worker(anytime);
    if (!outcome)
        outcome =
            mailbox_fits(&call->message) ? ask_worker(call, number) : NVML_ERROR_INVALID_ARGUMENT;
    leave(cancel_state);
    log_line(LOG_TRACE, "%s: %s", name, nvmlErrorString(outcome));
    return outcome;
}

nvmlReturn_t call_end(struct call *call, nvmlReturn_t outcome)
{
    message_release(&call->message);
    if (outcome || !call->reply.failed)
        return outcome;
    log_once(LOG_ERROR,
             "NVML: a reply is malformed; use the same release of culvert on both sides");
    return NVML_ERROR_UNKNOWN;
}

nvmlReturn_t call_refuse(atomic_flag *said, const char *name, const char *reason,
                         nvmlReturn_t outcome)
{
    if (!initialisations)
        return NVML_ERROR_UNINITIALIZED;
    if (!atomic_flag_test_and_set(said))
        log_warn("%s is refused: %s", name, reason);
    return outcome;
}

bool is_initialised(void)
{
    return initialisations > 0;
}

nvmlReturn_t client_nvmlInitWithFlags(unsigned int flags)
{
    int cancel_state = enter();
    if (initialisations++ == 0)
        initial_flags = flags;
    nvmlReturn_t outcome = prepare_worker(false);
    if (outcome && --initialisations == 0)
        disconnect();
    leave(cancel_state);
    return outcome;
}

nvmlReturn_t client_nvmlInit_v2(void)
{
    return client_nvmlInitWithFlags(0);
}

nvmlReturn_t client_nvmlShutdown(void)
{
    int cancel_state = enter();
    nvmlReturn_t outcome = initialisations ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED;
    if (!outcome && --initialisations == 0)
        disconnect();
    leave(cancel_state);
    return outcome;
}
