// The server's private key. Clients know it by its fingerprint, so there is no authority.
#pragma once
#include <openssl/types.h>

#include "net/auth/state.h"
#include "net/auth/token_store.h"

// The caller frees the key. NULL on failure.
EVP_PKEY *key_load(const struct state *state, struct problem *problem);

// Makes the key first if there is none. A damaged one is never replaced.
EVP_PKEY *key_load_or_make(const struct state *state, struct problem *problem);

// Whether it is missing beside tokens that are still valid, which a new one would void.
bool key_is_lost(const struct state *state, const struct token_store *store,
                 struct problem *problem);

// The SHA-256 of the public key, as X.509 encodes it.
bool key_fingerprint(const EVP_PKEY *key, uint8_t fingerprint[DIGEST_BYTES]);
