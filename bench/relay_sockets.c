#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/log.h"
#include "relay.h"

void fail(const char *format, ...)
{
    char text[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    log_error("relay: %s", text);
    _exit(2);
}

struct endpoint endpoint_parse(const char *text)
{
    const char *colon = strrchr(text, ':');
    char *end = NULL;
    if (!colon || strtoul(colon + 1, &end, 10) > UINT16_MAX || end == colon + 1 || *end)
        fail("'%s' is no address; write HOST:PORT, as in 127.0.0.1:7000 or [::1]:7000", text);
    int bracket = text[0] == '[' && colon[-1] == ']';
    char host[NI_MAXHOST];
    snprintf(host, sizeof host, "%.*s", (int)(colon - text) - 2 * bracket, text + bracket);

    struct addrinfo *found;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int error = getaddrinfo(host, colon + 1, &hints, &found);
    if (error)
        fail("cannot resolve '%s': %s", text, gai_strerror(error));
    struct endpoint endpoint = {.size = found->ai_addrlen};
    memcpy(&endpoint.address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return endpoint;
}

int endpoint_bind(struct endpoint *endpoint)
{
    struct sockaddr *address = (struct sockaddr *)&endpoint->address;
    int bound = socket(address->sa_family, SOCK_STREAM, 0);
    if (bound < 0 || setsockopt(bound, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(bound, address, endpoint->size) != 0 ||
        getsockname(bound, address, &endpoint->size) != 0)
        fail("cannot listen: %s; choose another address", strerror(errno));
    return bound;
}

int endpoint_listen(struct endpoint *endpoint)
{
    int listener = endpoint_bind(endpoint);
    if (listen(listener, SOMAXCONN) != 0)
        fail("cannot listen: %s; choose another address", strerror(errno));
    return listener;
}

int endpoint_connect(const struct endpoint *endpoint)
{
    int connected = socket(endpoint->address.ss_family, SOCK_STREAM, 0);
    if (connected < 0)
        return -1;
    if (connect(connected, (const struct sockaddr *)&endpoint->address, endpoint->size) == 0)
        return connected;
    close(connected);
    return -1;
}

void send_at_once(int socket)
{
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}
