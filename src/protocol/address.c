#include "protocol/address.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/numbers.h"
#include "base/text_file.h"

#define SPACES " \t\r\n"
#define SEPARATORS "," SPACES
#define HOST_CID 2
#define LOCAL_CID 1
#define SECRET_DIGITS_SHOWN 16 // more after the prefix make it a token, rather than a host's name

static const char *const schemes[] = {[SCHEME_UNIX] = "unix:",
                                      [SCHEME_TLS] = "tls:",
                                      [SCHEME_TCP] = "tcp:",
                                      [SCHEME_VSOCK] = "vsock:"};

static bool read_number(const char *text, uint32_t most, uint32_t *number)
{
    char *end;
    unsigned long value = strtoul(text, &end, 10);
    *number = (uint32_t)value;
    return isdigit((unsigned char)*text) && !*end && value <= most;
}

static const char *read_path(const char *path, struct address *address)
{
    while (strncmp(path, "///", 3) == 0)
        path += 2;
    if (!*path)
        return "the address has no path; write it as unix:PATH";
    if (strlen(path) >= sizeof address->place.sun_path)
        return "a socket's path can have at most 107 bytes; choose a shorter one";
    address->place.sun_family = AF_UNIX;
    memcpy(address->place.sun_path, path, strlen(path));
    return NULL;
}

static const char *read_cid(const char *cid, enum address_use use, struct address *address)
{
    if (use == TO_LISTEN && (!*cid || strcmp(cid, "*") == 0 || strcasecmp(cid, "any") == 0))
        address->cid = ANY_VSOCK_NUMBER;
    else if (strcasecmp(cid, "host") == 0)
        address->cid = HOST_CID;
    else if (strcasecmp(cid, "local") == 0)
        address->cid = LOCAL_CID;
    else if (!read_number(cid, ANY_VSOCK_NUMBER - 1, &address->cid))
        return "its CID is not a number; write it as vsock:CID:PORT, where a VM's host is 2";
    return NULL;
}

static bool is_ipv6(char *host)
{
    struct in6_addr ignored;
    char *zone = strchrnul(host, '%');
    char kept = *zone;
    *zone = '\0';
    bool valid = inet_pton(AF_INET6, host, &ignored) == 1;
    *zone = kept;
    return valid;
}

static const char *read_host(char *host, enum address_use use, struct address *address)
{
    size_t length = strlen(host);
    if (!length || strcmp(host, "*") == 0)
        return use == TO_LISTEN ? NULL : "the address has no host; write it as tls://HOST:PORT";
    if (host[0] == '[' && host[length - 1] == ']') {
        host[length - 1] = '\0';
        if (!is_ipv6(++host))
            return "its brackets hold no IPv6 address; write it as in tls://[::1]:PORT";
    } else if (strchr(host, ':')) {
        return "its host has a colon; put an IPv6 address in brackets, as in tls://[::1]:PORT";
    } else {
        for (const char *at = host; *at; at++)
            if (!isalnum((unsigned char)*at) && !strchr(".-_", *at))
                return "its host is neither a name nor an IP address; write it as tls://HOST:PORT";
    }
    if (strlen(host) >= sizeof address->host)
        return "a host's name can have at most 255 bytes; check it";
    for (size_t i = 0; host[i]; i++) // the name of an interface, after '%', has a case
        address->host[i] = memchr(host, '%', i) ? host[i] : (char)tolower((unsigned char)host[i]);
    return NULL;
}

static const char *read_host_and_port(char *host, enum address_use use, struct address *address)
{
    bool vsock = address->scheme == SCHEME_VSOCK;
    if (strncmp(host, "//", 2) == 0)
        host += 2;
    if (*host && host[strlen(host) - 1] == '/')
        host[strlen(host) - 1] = '\0';
    char *colon = strrchr(host, ':');
    if (!colon || strchr(colon, ']'))
        return "the address has no port; add :PORT at its end";
    *colon = '\0';
    if (!read_number(colon + 1, vsock ? ANY_VSOCK_NUMBER - 1 : UINT16_MAX, &address->port))
        return vsock ? "its port is not a number of 32 bits; write it as vsock:CID:PORT"
                     : "its port is not a number up to 65535; end the address with :PORT";
    if (!address->port && use == TO_CONNECT)
        return "port 0 is only for listening; use the port that the server printed";
    return vsock ? read_cid(host, use, address) : read_host(host, use, address);
}

static bool has_scheme(const char *text, enum scheme scheme)
{
    return strncasecmp(text, schemes[scheme], strlen(schemes[scheme])) == 0;
}

const char *address_parse(const char *text, enum address_use use, struct address *address)
{
    char copy[512];
    *address = (struct address){0};
    if (without_secret(text) != text)
        return "it holds a token; put that in CULVERT_TOKEN, and write tls://HOST:PORT here";
    if ((size_t)snprintf(copy, sizeof copy, "%s", text) >= sizeof copy)
        return "the address has over 511 bytes; check it";
    char *trimmed = text_trim(copy);
    for (size_t i = 0; i < COUNT_OF(schemes); i++) {
        if (!has_scheme(trimmed, (enum scheme)i))
            continue;
        char *rest = trimmed + strlen(schemes[i]);
        address->scheme = (enum scheme)i;
        const char *flaw =
            i == SCHEME_UNIX ? read_path(rest, address) : read_host_and_port(rest, use, address);
        address_spell(address);
        return flaw;
    }
    return "the address has no known scheme; write it as unix:PATH, tls://HOST:PORT, "
           "tcp://HOST:PORT or vsock:CID:PORT";
}

static size_t first_length(const char *list)
{
    if (!has_scheme(list, SCHEME_UNIX))
        return strcspn(list, SEPARATORS);
    for (const char *comma = list; (comma = strchr(comma, ',')); comma++)
        for (enum scheme scheme = 0; scheme < COUNT_OF(schemes); scheme++)
            if (has_scheme(comma + 1 + strspn(comma + 1, SPACES), scheme))
                return access(list + strlen(schemes[SCHEME_UNIX]), F_OK) == 0
                           ? strlen(list)
                           : (size_t)(comma - list);
    return strlen(list);
}

const char *address_list_next(const char **list, struct address *address)
{
    char entry[513]; // one more than an address can have
    const char *start = *list + strspn(*list, SEPARATORS);
    size_t length = first_length(start);
    snprintf(entry, sizeof entry, "%.*s", (int)min_u64(length, sizeof entry), start);
    const char *rest = start + length + strspn(start + length, SEPARATORS);
    *list = *rest ? rest : NULL;
    return address_parse(entry, TO_CONNECT, address);
}

const char *address_list_parse(const char *list, struct address *first, bool *has_several)
{
    const char *flaw = address_list_next(&list, first);
    *has_several = list;
    for (struct address next; list && !flaw;)
        if (!(flaw = address_list_next(&list, &next)) && first->scheme == SCHEME_UNIX &&
            next.scheme != SCHEME_UNIX)
            *first = next;
    return flaw;
}

void address_spell(struct address *address)
{
    char text[sizeof address->text];
    const char *scheme = schemes[address->scheme];
    if (address->scheme == SCHEME_UNIX)
        snprintf(text, sizeof text, "%s%s", scheme, address->place.sun_path);
    else if (address->scheme == SCHEME_VSOCK && address->cid == ANY_VSOCK_NUMBER)
        snprintf(text, sizeof text, "%s*:%u", scheme, address->port);
    else if (address->scheme == SCHEME_VSOCK)
        snprintf(text, sizeof text, "%s%u:%u", scheme, address->cid, address->port);
    else
        snprintf(text, sizeof text, strchr(address->host, ':') ? "%s//[%s]:%u" : "%s//%s:%u",
                 scheme, *address->host ? address->host : "*", address->port);
    memcpy(address->text, text, strlen(text) + 1);
}

const char *without_secret(const char *text)
{
    for (const char *at = text; (at = strcasestr(at, TOKEN_PREFIX)); at++)
        if (strspn(at + strlen(TOKEN_PREFIX), "0123456789abcdefABCDEF") > SECRET_DIGITS_SHOWN)
            return "(a token)";
    return text;
}
