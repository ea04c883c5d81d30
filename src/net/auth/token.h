// A token is "culvert1-SECRET-FINGERPRINT". The secret proves the client to the server, and the
// fingerprint proves the server's key to the client.
#pragma once
#include <stdint.h>

#include "protocol/address.h"

#define SECRET_BYTES ((size_t)32)
#define DIGEST_BYTES ((size_t)32) // of SHA-256
#define TOKEN_TEXT_BYTES (sizeof TOKEN_PREFIX + 2 * SECRET_BYTES + 1 + 2 * DIGEST_BYTES)

struct token {
    uint8_t secret[SECRET_BYTES];
    uint8_t fingerprint[DIGEST_BYTES];
};

void token_write(const struct token *token, char text[TOKEN_TEXT_BYTES]);

// Returns NULL, or what is wrong and how to mend it.
const char *token_parse(const char *text, struct token *token);
