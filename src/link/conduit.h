// A connected byte stream that never blocks, plain or under TLS. One thread uses it at a time.
#pragma once
#include <stdbool.h>
#include <sys/types.h>

struct conduit {
    int socket; // for poll() and socket options only
    // Each returns how many bytes it moved; 0 if it would block; or -1 if the stream has ended or
    // failed. After a write of 0, the next one offers at least the same bytes, from any address.
    // A read may leave bytes that poll() does not show, so read until it returns 0.
    ssize_t (*read)(struct conduit *conduit, void *bytes, size_t size);
    ssize_t (*write)(struct conduit *conduit, const void *bytes, size_t size);
    void (*close)(struct conduit *conduit); // frees it too
};

// Takes the socket over. NULL, with the socket closed, if memory ran out.
struct conduit *conduit_plain(int socket);
