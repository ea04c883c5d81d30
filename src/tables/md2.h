// MD2 (RFC 1319), which the runtime's handshake needs. The client may link no crypto library.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define MD2_BYTES 16

// All zeros is the starting state.
struct md2 {
    uint8_t digest[MD2_BYTES]; // the result, after md2_finish()
    uint8_t checksum[MD2_BYTES];
    uint8_t block[MD2_BYTES];
    size_t filled;
};

void md2_add(struct md2 *md2, const void *bytes, size_t size);
void md2_finish(struct md2 *md2);
