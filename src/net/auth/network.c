#include "net/auth/network.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/vm_sockets.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>

#include "base/numbers.h"

#define MAPPED_IPV4_AT 12
#define IPV6_NETWORK_BYTES 8

union socket_name {
    struct sockaddr any;
    struct sockaddr_in ipv4;
    struct sockaddr_in6 ipv6;
    struct sockaddr_vm vsock;
    struct sockaddr_storage storage;
};

static struct endpoint endpoint_of(const void *name, socklen_t size)
{
    struct endpoint endpoint = {.size = size};
    memcpy(&endpoint.name, name, size);
    return endpoint;
}

static size_t look_up(const struct address *address, struct endpoint *endpoints,
                      struct problem *problem)
{
    char port[16];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found;
    int error = getaddrinfo(address->host, port, &wanted, &found);
    if (error) {
        problem_set(problem, "cannot look up its host: %s; check the name",
                    error == EAI_SYSTEM ? strerror(errno) : gai_strerror(error));
        return 0;
    }
    size_t count = 0;
    for (const struct addrinfo *at = found; at && count < ENDPOINT_LIMIT; at = at->ai_next) {
        endpoints[count] = endpoint_of(at->ai_addr, at->ai_addrlen);
        size_t same = 0;
        while (memcmp(&endpoints[same].name, at->ai_addr, at->ai_addrlen) != 0)
            same++;
        count += same == count;
    }
    freeaddrinfo(found);
    return count;
}

size_t endpoints_find(const struct address *address, struct endpoint endpoints[ENDPOINT_LIMIT],
                      struct problem *problem)
{
    if (address->scheme == SCHEME_UNIX) {
        endpoints[0] = endpoint_of(&address->place, sizeof address->place);
        return 1;
    }
    if (address->scheme == SCHEME_VSOCK) {
        struct sockaddr_vm name = {.svm_family = AF_VSOCK,
                                   .svm_cid = address->cid,
                                   .svm_port = address->port ? address->port : VMADDR_PORT_ANY};
        endpoints[0] = endpoint_of(&name, sizeof name);
        return 1;
    }
    if (*address->host)
        return look_up(address, endpoints, problem);
    // The first takes both kinds of client, where the kernel has IPv6.
    struct sockaddr_in6 ipv6 = {.sin6_family = AF_INET6, .sin6_port = htons(address->port)};
    struct sockaddr_in ipv4 = {.sin_family = AF_INET, .sin_port = htons(address->port)};
    endpoints[0] = endpoint_of(&ipv6, sizeof ipv6);
    endpoints[1] = endpoint_of(&ipv4, sizeof ipv4);
    return 2;
}

bool endpoints_are_several(const struct endpoint *endpoints, size_t count)
{
    return count > 2 || (count == 2 && endpoints[0].name.ss_family == endpoints[1].name.ss_family);
}

struct address endpoint_address(const struct endpoint *endpoint, const struct address *whole)
{
    struct address address = *whole;
    if (*whole->host)
        getnameinfo((const struct sockaddr *)&endpoint->name, endpoint->size, address.host,
                    sizeof address.host, NULL, 0, NI_NUMERICHOST);
    address_spell(&address);
    return address;
}

// An IPv6 socket shows an IPv4 peer under a mapped address.
static void unmap(union socket_name *name)
{
    if (name->any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&name->ipv6.sin6_addr))
        return;
    struct sockaddr_in ipv4 = {.sin_family = AF_INET, .sin_port = name->ipv6.sin6_port};
    memcpy(&ipv4.sin_addr, name->ipv6.sin6_addr.s6_addr + MAPPED_IPV4_AT, sizeof ipv4.sin_addr);
    name->ipv4 = ipv4;
}

bool endpoint_is_loopback(const struct endpoint *endpoint)
{
    union socket_name name = {.storage = endpoint->name};
    unmap(&name);
    if (name.any.sa_family == AF_INET)
        return ntohl(name.ipv4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return name.any.sa_family == AF_INET6 && IN6_IS_ADDR_LOOPBACK(&name.ipv6.sin6_addr);
}

const char *vsock_remedy(const struct endpoint *endpoint, int error)
{
    return endpoint->name.ss_family == AF_VSOCK && (error == EPERM || error == ENOSYS)
               ? "a seccomp profile forbids AF_VSOCK, as Docker's default one does; allow it in a "
                 "profile of "
                 "your own, or use a Unix socket from `culvert serve --upstream` outside the "
                 "container"
               : NULL;
}

uint32_t socket_port(int socket)
{
    union socket_name name = {.storage = {0}};
    getsockname(socket, &name.any, &(socklen_t){sizeof name});
    if (name.any.sa_family == AF_VSOCK)
        return name.vsock.svm_port;
    return ntohs(name.any.sa_family == AF_INET ? name.ipv4.sin_port : name.ipv6.sin6_port);
}

void socket_make_prompt(int socket)
{
    fcntl(socket, F_SETFL, fcntl(socket, F_GETFL) | O_NONBLOCK);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)); // others have no delay
}

struct peer peer_of(int socket)
{
    struct peer peer = {.text = "a peer that has gone", .user = UNKNOWN_USER};
    union socket_name name = {.storage = {0}};
    char host[INET6_ADDRSTRLEN];
    struct ucred local;
    getpeername(socket, &name.any, &(socklen_t){sizeof name});
    unmap(&name);
    sa_family_t family = name.any.sa_family;
    if (family == AF_INET) {
        inet_ntop(family, &name.ipv4.sin_addr, host, sizeof host);
        snprintf(peer.text, sizeof peer.text, "%s:%u", host, ntohs(name.ipv4.sin_port));
        peer.source = name.ipv4.sin_addr.s_addr;
    } else if (family == AF_INET6) {
        inet_ntop(family, &name.ipv6.sin6_addr, host, sizeof host);
        snprintf(peer.text, sizeof peer.text, "[%s]:%u", host, ntohs(name.ipv6.sin6_port));
        memcpy(&peer.source, &name.ipv6.sin6_addr, IPV6_NETWORK_BYTES);
    } else if (family == AF_VSOCK) {
        snprintf(peer.text, sizeof peer.text, "vsock:%u:%u", name.vsock.svm_cid,
                 name.vsock.svm_port);
        peer.source = name.vsock.svm_cid;
    } else if (family == AF_UNIX && getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &local,
                                               &(socklen_t){sizeof local}) == 0) {
        snprintf(peer.text, sizeof peer.text, "local process %d", local.pid);
        peer.source = peer.user = local.uid;
    }
    peer.source = hash_word(hash_word(0, family), peer.source);
    return peer;
}
