#include "protocol/greeting.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/config.h"
#include "base/log.h"
#include "base/quantities.h"
#include "base/settings.h"
#include "os/job.h"
#include "os/shared_file.h"
#include "os/socket.h"
#include "protocol/address.h"
#include "protocol/gateway_launch.h"
#include "protocol/layout.h"

#define REQUEST_BYTES 80 // of the numbers that a client adds to the variables in its hello
#define WELCOME_TIMEOUT_NS (30 * NS_PER_S) // a worker has to load the driver first
#define GATEWAY_TIMEOUTS 3 // to ask several servers, to claim room at one, and to connect

static const struct preamble own_preamble = {PROTOCOL_MAGIC, PROTOCOL_VERSION};

// The driver's documented variables, less those that name a file or attach a tool.
static const char *const forwarded[] = {
    "CUDA_AUTO_BOOST",
    "CUDA_BINARY_LOADER_THREAD_COUNT",
    "CUDA_CACHE_DISABLE",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "CUDA_DEVICE_MAX_COPY_CONNECTIONS",
    "CUDA_DEVICE_ORDER",
    "CUDA_DISABLE_JIT",
    "CUDA_DISABLE_PTX_JIT",
    "CUDA_FORCE_JIT",
    "CUDA_FORCE_PRELOAD_LIBRARIES",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_GRAPHS_USE_NODE_PRIORITY",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_DATA_LOADING",
    "CUDA_MODULE_LOADING",
    "CUDA_SCALE_LAUNCH_QUEUES",
    "CUDA_VISIBLE_DEVICES",
};

bool variable_is_forwarded(const char *assignment)
{
    size_t length = strcspn(assignment, "=");
    for (size_t i = 0; assignment[length] && i < COUNT_OF(forwarded); i++)
        if (strlen(forwarded[i]) == length && memcmp(forwarded[i], assignment, length) == 0)
            return true;
    return false;
}

void hello_list_variables(char environment[HELLO_ENVIRONMENT_BYTES])
{
    size_t used = 0;
    memset(environment, 0, HELLO_ENVIRONMENT_BYTES);
    for (char **variable = environ; variable && *variable; variable++) {
        if (!variable_is_forwarded(*variable))
            continue;
        size_t size = strlen(*variable) + 1;
        if (size < HELLO_ENVIRONMENT_BYTES - used) {
            memcpy(environment + used, *variable, size);
            used += size;
        } else {
            log_warn("%.*s is ignored: the CUDA variables are limited to %d bytes in all",
                     (int)strcspn(*variable, "="), *variable, HELLO_ENVIRONMENT_BYTES);
        }
    }
}

bool hello_is_valid(const struct hello *hello)
{
    const char *end = hello->environment + sizeof hello->environment;
    return hello->service >= SERVICE_CUDA && hello->service <= SERVICE_CONTROL &&
           hello->window < WINDOW_COUNT && hello->own_span_count <= HELLO_OWN_SPANS && !end[-1] &&
           !end[-2];
}

bool hello_is_default(const struct hello *hello)
{
    // PyTorch sets this one, to the value that is the driver's default.
    for (const char *at = hello->environment; *at; at += strlen(at) + 1)
        if (variable_is_forwarded(at) && strcmp(at, "CUDA_MODULE_LOADING=LAZY") != 0)
            return false;
    return hello->service == SERVICE_CUDA && hello->window == 0 && hello->own_span_count == 0;
}

const char *hello_variable(const struct hello *hello, const char *name)
{
    for (const char *at = hello->environment; *at; at += strlen(at) + 1)
        if (strncmp(at, name, strlen(name)) == 0 && at[strlen(name)] == '=')
            return at + strlen(name) + 1;
    return NULL;
}

uint64_t hello_number(const struct hello *hello, enum setting setting)
{
    const char *value = hello_variable(hello, settings[setting].name);
    return value ? strtoull(value, NULL, 10) : 0;
}

bool memory_limit_parse(const char *text, uint64_t *bytes)
{
    return size_parse(text, bytes) && *bytes >= MIB;
}

char *hello_add_requests(struct hello *hello, uint64_t memory, uint64_t job)
{
    char *end = hello->environment;
    while (*end)
        end += strlen(end) + 1;
    if (hello->environment + sizeof hello->environment - end < REQUEST_BYTES)
        return NULL;
    snprintf(end, REQUEST_BYTES, "%s=%" PRIu64 "%c%s=%" PRIu64, settings[SETTING_MEMORY].name,
             memory, '\0', settings[SETTING_JOB].name, job);
    return end;
}

// Returns where they went, for the caller to clear again; NULL on failure.
static char *add_requests(struct hello *hello, struct problem *cause)
{
    char text[64];
    uint64_t bytes = 0;
    if (setting_text(SETTING_MEMORY, text, sizeof text) && !memory_limit_parse(text, &bytes)) {
        problem_set(cause, "CULVERT_MEMORY=%s is " MEMORY_LIMIT_FLAW, text);
        return NULL;
    }
    char *added = hello_add_requests(hello, bytes, own_job());
    if (!added)
        problem_set(cause, "the CUDA variables leave no room in the greeting; shorten them");
    return added;
}

bool greeting_admit(int socket, int attached)
{
    struct welcome welcome = {.preamble = own_preamble};
    return socket_send(socket, &welcome, sizeof welcome, attached);
}

void greeting_refuse(int socket, const char *format, ...)
{
    struct welcome welcome = {.preamble = own_preamble};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(welcome.refusal, sizeof welcome.refusal, format, arguments);
    va_end(arguments);
    socket_send(socket, &welcome, sizeof welcome, -1);
}

void greeting_refuse_at_length(int socket, const char *refusal)
{
    char bytes[sizeof own_preamble + LONG_REFUSAL_BYTES] = "";
    memcpy(bytes, &own_preamble, sizeof own_preamble);
    snprintf(bytes + sizeof own_preamble, LONG_REFUSAL_BYTES, "%s", refusal);
    socket_send(
        socket, bytes,
        max_u64(sizeof(struct welcome), sizeof own_preamble + strlen(bytes + sizeof own_preamble)),
        -1);
}

void greeting_refer(int socket, const char *address)
{
    struct welcome welcome = {.preamble = {REFERRAL_MAGIC, PROTOCOL_VERSION}};
    snprintf(welcome.refusal, sizeof welcome.refusal, "%s", address);
    socket_send(socket, &welcome, sizeof welcome, -1);
}

static void set_receive_timeout(int socket, int64_t limit_ns)
{
    struct timeval limit = {limit_ns / NS_PER_S, limit_ns % NS_PER_S / NS_PER_US};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

static int64_t timeout_or(int64_t fallback_ns)
{
    return setting_duration(SETTING_CONNECT_TIMEOUT, 100 * NS_PER_MS, 300 * NS_PER_S, fallback_ns);
}

int64_t greeting_timeout_ns(void)
{
    return timeout_or(10 * NS_PER_S);
}

struct reply {
    struct problem cause;
    char whole_refusal[LONG_REFUSAL_BYTES]; // empty unless the server refused
    bool refers;                            // so `cause` holds an address
};

static void note_refusal(int socket, const struct welcome *welcome, struct reply *reply)
{
    char *text = reply->whole_refusal;
    size_t length = strnlen(welcome->refusal, sizeof welcome->refusal);
    memcpy(text, welcome->refusal, length);
    ssize_t more = length == sizeof welcome->refusal
                       ? recv(socket, text + length, LONG_REFUSAL_BYTES - length - 1, MSG_DONTWAIT)
                       : 0;
    text[length + (more > 0 ? (size_t)more : 0)] = '\0';
}

static bool hear_welcome(int socket, int64_t timeout_ns, int *attached, struct reply *reply)
{
    struct welcome welcome;
    struct problem *cause = &reply->cause;
    set_receive_timeout(socket, timeout_ns);
    if (!socket_receive(socket, &welcome, sizeof welcome, attached))
        return problem_set(cause, errno == EAGAIN
                                      ? "it did not answer in time; see the server's log, or raise "
                                        "CULVERT_CONNECT_TIMEOUT"
                                      : "it closed the connection; see the server's log");
    if ((reply->refers = welcome.preamble.magic == REFERRAL_MAGIC))
        return problem_set(cause, "%.*s", (int)sizeof welcome.refusal, welcome.refusal);
    if (welcome.preamble.magic != PROTOCOL_MAGIC)
        return problem_set(cause, "it is not a culvert server; check the address");
    if (welcome.preamble.version != PROTOCOL_VERSION)
        return problem_set(cause,
                           "it speaks protocol version %u and this client speaks version %u; use "
                           "the same release of culvert on both sides",
                           welcome.preamble.version, PROTOCOL_VERSION);
    if (welcome.refusal[0]) {
        note_refusal(socket, &welcome, reply);
        return false;
    }
    set_receive_timeout(socket, 0);
    return true;
}

static int hang_up(int socket, int *attached)
{
    close(socket);
    if (*attached >= 0)
        close(*attached);
    *attached = -1;
    return -1;
}

static int greet_server(const struct address *address, const struct hello *hello, int *attached,
                        struct reply *reply)
{
    int socket = socket_connect(&address->place);
    if (socket < 0) {
        problem_set(&reply->cause, "%s; %s", strerror(errno),
                    errno == EACCES ? "ask for write permission on the socket"
                                    : "start one with `culvert serve`");
        return -1;
    }
    socket_send(socket, hello, sizeof *hello, -1); // a refusal may be waiting even if this fails
    return hear_welcome(socket, timeout_or(WELCOME_TIMEOUT_NS), attached, reply)
               ? socket
               : hang_up(socket, attached);
}

static int greet_gateway(const char *servers, const struct hello *hello, int *attached,
                         struct reply *reply)
{
    int socket = launch_gateway(servers, hello, &reply->cause);
    if (socket < 0)
        return -1;
    int64_t timeout_ns = timeout_or(WELCOME_TIMEOUT_NS) + GATEWAY_TIMEOUTS * greeting_timeout_ns();
    return hear_welcome(socket, timeout_ns, attached, reply) ? socket : hang_up(socket, attached);
}

static bool can_be_shared(int file)
{
    void *memory = shared_file_map(file, 0, 1);
    if (memory)
        munmap(memory, 1);
    return memory;
}

static int greet(const struct address *address, const struct hello *hello, int *attached,
                 struct reply *reply)
{
    if (address->scheme == SCHEME_UNIX) {
        int socket = greet_server(address, hello, attached, reply);
        if (socket < 0 || hello->service == SERVICE_CONTROL || can_be_shared(*attached))
            return socket;
        log_info("%s cannot share memory, so a gateway carries the calls", address->text);
        hang_up(socket, attached);
    }
    return greet_gateway(address->text, hello, attached, reply);
}

static int greet_one_of(const char *servers, const struct hello *hello, int *attached,
                        struct reply *reply)
{
    struct address local;
    int socket = greet_gateway(servers, hello, attached, reply);
    if (reply->refers && !address_parse(reply->cause.text, TO_CONNECT, &local))
        return greet(&local, hello, attached, reply);
    return socket;
}

int greeting_connect(struct hello *hello, int *attached, char *problem, size_t capacity)
{
    return greeting_connect_to(NULL, hello, attached, problem, capacity);
}

static int greet_named(const char *text, struct hello *hello, int *attached, char *problem,
                       size_t capacity)
{
    struct reply reply = {0};
    struct address address;
    bool has_several;
    const char *flaw = address_list_parse(text, &address, &has_several);
    char *added = flaw ? NULL : add_requests(hello, &reply.cause);
    int socket = !added        ? -1
                 : has_several ? greet_one_of(text, hello, attached, &reply)
                               : greet(&address, hello, attached, &reply);
    if (added)
        memset(added, 0, REQUEST_BYTES);
    if (socket >= 0)
        return socket;
    const char *cause = flaw ? flaw : *reply.whole_refusal ? reply.whole_refusal : reply.cause.text;
    if (has_several && !flaw)
        snprintf(problem, capacity, "cannot use the listed servers: %s", cause);
    else
        snprintf(problem, capacity, "cannot use the server at %.511s: %s", without_secret(text),
                 cause);
    return -1;
}

int greeting_connect_to(const char *server, struct hello *hello, int *attached, char *problem,
                        size_t capacity)
{
    char configured[SERVER_LIST_BYTES];
    struct problem cause;
    *attached = -1;
    hello->preamble = own_preamble;
    if (!server && !config_server(configured, sizeof configured, &cause))
        snprintf(problem, capacity, "%s", cause.text);
    else if (!*(server = server ? server : configured))
        snprintf(problem, capacity,
                 "no server is named: set CULVERT_SERVER, or start the program with `culvert run`");
    else
        return greet_named(server, hello, attached, problem, capacity);
    return -1;
}
