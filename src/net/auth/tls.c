#include "net/auth/tls.h"

#include <errno.h>
#include <malloc.h>
#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/numbers.h"
#include "net/auth/key.h"

#define AES_FIRST "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256:TLS_AES_256_GCM_SHA384"
#define CHACHA_FIRST "TLS_CHACHA20_POLY1305_SHA256:TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384"
#define CERTIFICATE_DAYS 3650
// Two records. More is slower, as OpenSSL moves the rest of the buffer down after each.
#define READ_AHEAD_BYTES (36 * KIB)

struct tls_transport {
    struct transport transport;
    SSL *ssl;
    bool holds_reads;
    bool more_follows; // the record being written
    bool is_stalled;   // in the middle of one
    uint64_t records;  // written with the present key
};

// Set once, before any other thread starts.
static SSL_CTX *context;
static BIO_METHOD *socket_method;
static bool is_client;
static const struct token *held_tokens;
static size_t held_count;
static EVP_PKEY *own_key; // a server's
static X509 *own_certificate;

static struct token session_token; // only its fingerprint
static atomic_bool has_session;

uint64_t tls_records_per_key = 1 << 23;

static int socket_write(BIO *bio, const char *bytes, int size)
{
    const struct tls_transport *tls = BIO_get_data(bio);
    // A record holds 16 KiB, and a packet for each would cost more than its encryption.
    int flags = MSG_NOSIGNAL | (tls->more_follows ? MSG_MORE : 0);
    ssize_t sent = send(tls->transport.socket, bytes, (size_t)size, flags);
    BIO_clear_retry_flags(bio);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR))
        BIO_set_retry_write(bio);
    return (int)sent;
}

static int socket_read(BIO *bio, char *bytes, int size)
{
    const struct tls_transport *tls = BIO_get_data(bio);
    ssize_t got = tls->holds_reads ? -1 : recv(tls->transport.socket, bytes, (size_t)size, 0);
    BIO_clear_retry_flags(bio);
    if (got < 0 && (tls->holds_reads || errno == EAGAIN || errno == EINTR))
        BIO_set_retry_read(bio);
    return (int)got;
}

static long socket_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static const char *last_reason(void)
{
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());
    return reason ? reason : "OpenSSL gave no reason";
}

static bool cannot_set_up(struct problem *problem)
{
    return problem_set(problem, "cannot set up TLS 1.3: %s; check OpenSSL's configuration",
                       last_reason());
}

static bool set_up(const SSL_METHOD *method)
{
    // Other threads may still be in OpenSSL at exit.
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    context = SSL_CTX_new(method);
    socket_method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "transport");
    if (!context || !socket_method)
        return false;
    BIO_meth_set_write(socket_method, socket_write);
    BIO_meth_set_read(socket_method, socket_read);
    BIO_meth_set_ctrl(socket_method, socket_control);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    SSL_CTX_set_read_ahead(context, true);
    SSL_CTX_set_default_read_buffer_len(context, READ_AHEAD_BYTES);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    // With these, ChaCha20 is chosen exactly if either end lacks AES instructions.
    SSL_CTX_set_options(context, SSL_OP_CIPHER_SERVER_PREFERENCE | SSL_OP_PRIORITIZE_CHACHA);
    return SSL_CTX_set_ciphersuites(context,
                                    __builtin_cpu_supports("aes") ? AES_FIRST : CHACHA_FIRST) &&
           SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_num_tickets(context, 0);
}

static const struct token *token_for(const X509 *certificate)
{
    uint8_t fingerprint[DIGEST_BYTES];
    if (!certificate || !key_fingerprint(X509_get0_pubkey(certificate), fingerprint))
        return NULL;
    for (size_t i = 0; i < held_count; i++)
        if (memcmp(fingerprint, held_tokens[i].fingerprint, sizeof fingerprint) == 0)
            return &held_tokens[i];
    return has_session && memcmp(fingerprint, session_token.fingerprint, sizeof fingerprint) == 0
               ? &session_token
               : NULL;
}

const struct token *tls_expect_session_key(const uint8_t fingerprint[DIGEST_BYTES])
{
    memcpy(session_token.fingerprint, fingerprint, DIGEST_BYTES);
    has_session = true;
    return &session_token;
}

const struct token *tls_token(const struct transport *transport)
{
    return token_for(SSL_get0_peer_certificate(((const struct tls_transport *)transport)->ssl));
}

// OpenSSL goes on to check that the server holds the private half.
static int check_key(X509_STORE_CTX *store, void *unused)
{
    (void)unused;
    if (token_for(X509_STORE_CTX_get0_cert(store)))
        return true;
    X509_STORE_CTX_set_error(store, X509_V_ERR_CERT_REJECTED); // sends "bad certificate"
    return false;
}

bool tls_be_client(const struct token *tokens, size_t count, struct problem *problem)
{
    if (!set_up(TLS_client_method()))
        return cannot_set_up(problem);
    is_client = true;
    held_tokens = tokens;
    held_count = count;
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_cert_verify_callback(context, check_key, NULL);
    return true;
}

// TLS needs a certificate to carry the public key. Nothing else in it is read.
static bool wrap_key(X509 *certificate, EVP_PKEY *key)
{
    X509_NAME *name = X509_get_subject_name(certificate);
    return X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const uint8_t *)"culvert", -1, -1,
                                      0) &&
           X509_set_issuer_name(certificate, name) &&
           X509_gmtime_adj(X509_getm_notBefore(certificate), 0) &&
           X509_time_adj_ex(X509_getm_notAfter(certificate), CERTIFICATE_DAYS, 0, NULL) &&
           X509_set_pubkey(certificate, key) && X509_sign(certificate, key, NULL);
}

static void free_wiped(void *memory, const char *file, int line)
{
    (void)file, (void)line;
    if (memory)
        explicit_bzero(memory, malloc_usable_size(memory));
    free(memory);
}

static void *allocate(size_t size, const char *file, int line)
{
    (void)file, (void)line;
    return malloc(size);
}

static void *reallocate_wiped(void *old, size_t size, const char *file, int line)
{
    void *moved = size ? malloc(size) : NULL;
    if (moved && old)
        memcpy(moved, old, min_u64(size, malloc_usable_size(old)));
    if (moved || !size)
        free_wiped(old, file, line);
    return moved;
}

void tls_wipe_what_is_freed(void)
{
    CRYPTO_set_mem_functions(allocate, reallocate_wiped, free_wiped);
}

// Each connection gets the key itself, since it would keep a context's alive.
bool tls_be_server(EVP_PKEY *key, struct problem *problem)
{
    EVP_PKEY_free(own_key);
    X509_free(own_certificate);
    own_key = key;
    own_certificate = context || set_up(TLS_server_method()) ? X509_new() : NULL;
    return (key && own_certificate && wrap_key(own_certificate, key)) || cannot_set_up(problem);
}

__attribute__((noinline)) static void wipe_stack(void)
{
    char used[128 * KIB];
    explicit_bzero(used, sizeof used);
}

bool tls_change_to_session_key(struct transport *first, uint8_t fingerprint[DIGEST_BYTES],
                               struct problem *problem)
{
    SSL_certs_clear(((struct tls_transport *)first)->ssl);
    bool changed = tls_be_server(EVP_EC_gen("P-256"), problem) &&
                   (key_fingerprint(own_key, fingerprint) || cannot_set_up(problem));
    wipe_stack();
    return changed;
}

// For a call that moved nothing: 0 if it would block, else -1.
static ssize_t stalled(const struct tls_transport *tls)
{
    int error = SSL_get_error(tls->ssl, 0);
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE)
        return 0;
    ERR_clear_error(); // or the thread's next transport would inherit it
    return -1;
}

static ssize_t tls_read(struct transport *transport, void *bytes, size_t size)
{
    const struct tls_transport *tls = (struct tls_transport *)transport;
    size_t got;
    return SSL_read_ex(tls->ssl, bytes, size, &got) ? (ssize_t)got : stalled(tls);
}

static ssize_t tls_write(struct transport *transport, const void *bytes, size_t size)
{
    struct tls_transport *tls = (struct tls_transport *)transport;
    size_t sent;
    tls->more_follows = size > SSL3_RT_MAX_PLAIN_LENGTH;
    if (tls->records >= tls_records_per_key && !tls->is_stalled &&
        SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED))
        tls->records = 0;
    if ((tls->is_stalled = !SSL_write_ex(tls->ssl, bytes, size, &sent)))
        return stalled(tls);
    tls->records += 1 + sent / (SSL3_RT_MAX_PLAIN_LENGTH + 1);
    return (ssize_t)sent;
}

// The link says its own goodbye, so a cut cannot pass for an end.
static void tls_close(struct transport *transport)
{
    struct tls_transport *tls = (struct tls_transport *)transport;
    SSL_free(tls->ssl);
    close(transport->socket);
    free(tls);
}

struct transport *transport_tls(int socket)
{
    struct tls_transport *tls = calloc(1, sizeof *tls);
    if (!tls) {
        close(socket);
        return NULL;
    }
    tls->transport = (struct transport){socket, tls_read, tls_write, tls_close};
    tls->ssl = SSL_new(context);
    bool is_ready = tls->ssl && (is_client || SSL_use_cert_and_key(tls->ssl, own_certificate,
                                                                   own_key, NULL, true));
    BIO *bio = is_ready ? BIO_new(socket_method) : NULL;
    if (!bio) {
        tls_close(&tls->transport);
        return NULL;
    }
    BIO_set_data(bio, tls);
    BIO_set_init(bio, true);
    SSL_set_bio(tls->ssl, bio, bio);
    if (is_client) {
        tls->holds_reads = true;
        SSL_connect(tls->ssl); // a failure shows at the next step
        tls->holds_reads = false;
    } else {
        SSL_set_accept_state(tls->ssl);
    }
    ERR_clear_error();
    return &tls->transport;
}

// Its messages are far smaller than a new socket's buffer, so it never waits to write.
enum tls_progress tls_handshake(struct transport *transport, const char **reason)
{
    const struct tls_transport *tls = (struct tls_transport *)transport;
    ERR_clear_error();
    int result = SSL_do_handshake(tls->ssl);
    if (result == 1)
        return HANDSHAKE_DONE;
    int error = SSL_get_error(tls->ssl, result);
    int cause = ERR_GET_REASON(ERR_peek_last_error());
    *reason = last_reason();
    ERR_clear_error();
    if (error == SSL_ERROR_WANT_READ)
        return HANDSHAKE_WAITS;
    if (cause == SSL_R_CERTIFICATE_VERIFY_FAILED || cause == SSL_R_SSLV3_ALERT_BAD_CERTIFICATE)
        return HANDSHAKE_WRONG_KEY;
    return error == SSL_ERROR_SSL && cause != SSL_R_UNEXPECTED_EOF_WHILE_READING ? HANDSHAKE_FAILED
                                                                                 : HANDSHAKE_CLOSED;
}
