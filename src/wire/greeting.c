#include "wire/greeting.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/settings.h"
#include "wire/layout.h"
#include "wire/socket.h"

#define WELCOME_TIMEOUT_S 30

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

bool hello_is_valid(const struct hello *hello)
{
    const char *end = hello->environment + sizeof hello->environment;
    return (hello->service == SERVICE_CUDA || hello->service == SERVICE_NVML) &&
           hello->window < WINDOW_COUNT && hello->own_span_count <= HELLO_OWN_SPANS && !end[-1] &&
           !end[-2];
}

bool hello_is_default(const struct hello *hello)
{
    // PyTorch sets this one, to the value that is the driver's default.
    for (const char *at = hello->environment; *at; at += strlen(at) + 1)
        if (strcmp(at, "CUDA_MODULE_LOADING=LAZY") != 0)
            return false;
    return hello->service == SERVICE_CUDA && hello->window == 0 && hello->own_span_count == 0;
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

static void set_receive_timeout(int socket, int seconds)
{
    struct timeval limit = {.tv_sec = seconds};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

static bool exchange(int socket, struct hello *hello, int *attached, char *cause, size_t capacity)
{
    struct welcome welcome;
    hello->preamble = own_preamble;
    set_receive_timeout(socket, WELCOME_TIMEOUT_S);
    socket_send(socket, hello, sizeof *hello, -1); // a refusal may be waiting even if this fails
    if (!socket_receive(socket, &welcome, sizeof welcome, attached))
        snprintf(cause, capacity, "%s; see the server's log",
                 errno == EAGAIN ? "it did not answer in time" : "it closed the connection");
    else if (welcome.preamble.magic != PROTOCOL_MAGIC)
        snprintf(cause, capacity, "it is not a culvert server; check the address");
    else if (welcome.preamble.version != PROTOCOL_VERSION)
        snprintf(cause, capacity,
                 "it speaks protocol version %u and this client speaks version %u; use the same "
                 "release of culvert on both sides",
                 welcome.preamble.version, PROTOCOL_VERSION);
    else if (welcome.refusal[0])
        snprintf(cause, capacity, "%.*s", (int)sizeof welcome.refusal, welcome.refusal);
    else {
        set_receive_timeout(socket, 0);
        return true;
    }
    return false;
}

int greeting_connect(struct hello *hello, int *attached, char *problem, size_t capacity)
{
    char address[512];
    char cause[600];
    struct sockaddr_un place;
    *attached = -1;
    if (!setting_text(SETTING_SERVER, address, sizeof address)) {
        snprintf(problem, capacity,
                 "no server is named: set CULVERT_SERVER, or start the program with `culvert run`");
        return -1;
    }
    const char *flaw = address_parse(address, &place);
    int socket = flaw ? -1 : socket_connect(&place);
    if (flaw)
        snprintf(cause, sizeof cause, "%s", flaw);
    else if (socket < 0)
        snprintf(cause, sizeof cause, "%s; %s", strerror(errno),
                 errno == EACCES ? "ask for write permission on the socket"
                                 : "start one with `culvert serve`");
    else if (exchange(socket, hello, attached, cause, sizeof cause))
        return socket;
    snprintf(problem, capacity, "cannot use the server at %s: %s", address, cause);
    if (socket >= 0)
        close(socket);
    if (*attached >= 0)
        close(*attached);
    return -1;
}
