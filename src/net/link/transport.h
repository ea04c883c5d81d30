// A connected byte stream that never blocks, plain or under TLS. One thread uses it at a time.
#pragma once
#include <stdbool.h>
#include <sys/types.h>

struct transport {
    int socket; // for poll() and socket options only
    // Each returns how many bytes it moved; 0 if it would block; or -1 if the stream has ended or
    // failed. After a write of 0, the next one offers at least the same bytes, from any address.
    // A read may leave bytes that poll() does not show, so read until it returns 0.
    ssize_t (*read)(struct transport *transport, void *bytes, size_t size);
    ssize_t (*write)(struct transport *transport, const void *bytes, size_t size);
    void (*close)(struct transport *transport); // frees it too
};

// Takes the socket over. NULL, with the socket closed, if memory ran out.
struct transport *transport_plain(int socket);
