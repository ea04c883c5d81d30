// Where a server is: unix:PATH, tls://HOST:PORT, tcp://HOST:PORT or vsock:CID:PORT.
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <sys/un.h>

#define TOKEN_PREFIX "culvert1-"
#define ANY_VSOCK_NUMBER UINT32_MAX

enum scheme {
    SCHEME_UNIX,
    SCHEME_TLS,
    SCHEME_TCP,
    SCHEME_VSOCK
};

struct address {
    enum scheme scheme;
    struct sockaddr_un place; // for SCHEME_UNIX
    char host[256];           // with no brackets; empty for every interface
    uint32_t cid;
    uint32_t port;
    char text[288]; // in its usual spelling
};

// Only a listener may have port 0, for any free one, and "*" for any host or CID.
enum address_use {
    TO_CONNECT,
    TO_LISTEN
};

// Returns NULL, or what is wrong and how to mend it.
const char *address_parse(const char *text, enum address_use use, struct address *address);

// Reads the first address of a list, as address_parse does, and moves `*list` to the next or to
// NULL. Commas or white space separate them. A path ends only at a comma that a scheme follows, and
// not even there if the rest of the list names a file.
const char *address_list_next(const char **list, struct address *address);

// Checks every address. `first` gets the first that is no Unix socket, or else the very first.
const char *address_list_parse(const char *list, struct address *first, bool *has_several);

// Renews `text` after a change to the rest.
void address_spell(struct address *address);

// For quoting what a user gave, who may have pasted a token in the wrong place.
const char *without_secret(const char *text);
