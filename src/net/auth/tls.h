// Transports under TLS 1.3. A process is either a client or a server, and sets that up once.
#pragma once
#include <openssl/types.h>

#include "base/log.h"
#include "net/auth/token.h"
#include "net/link/transport.h"

// A client completes a handshake only with the holder of a key that one of these tokens names. It
// keeps the pointer.
bool tls_be_client(const struct token *tokens, size_t count, struct problem *problem);

// Takes the key over.
bool tls_be_server(EVP_PKEY *key, struct problem *problem);

// A session's later connections use a key of its own, so that its gateway can forget the server's.
// For no copy to stay behind, call the first of these before any other use of OpenSSL. The client
// gets the token that tls_token will give for that key.
void tls_wipe_what_is_freed(void);
bool tls_change_to_session_key(struct transport *first, uint8_t fingerprint[DIGEST_BYTES],
                               struct problem *problem);
const struct token *tls_expect_session_key(const uint8_t fingerprint[DIGEST_BYTES]);

// Then a connection updates its key. AES-GCM is safe for 2^24.5 (RFC 8446, 5.5).
extern uint64_t tls_records_per_key;

// Takes over a non-blocking socket. A client sends its first message and reads nothing yet. NULL,
// with the socket closed, if memory ran out.
struct transport *transport_tls(int socket);

enum tls_progress {
    HANDSHAKE_DONE,
    HANDSHAKE_WAITS,     // for the socket to be readable
    HANDSHAKE_WRONG_KEY, // the client expected another
    HANDSHAKE_CLOSED,
    HANDSHAKE_FAILED // `reason` says why
};

// Takes the handshake as far as it can go now. The transport is usable once that is done.
enum tls_progress tls_handshake(struct transport *transport, const char **reason);

// For a client whose handshake is done: the token that names the server's key.
const struct token *tls_token(const struct transport *transport);
