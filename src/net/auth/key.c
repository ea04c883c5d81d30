#include "net/auth/key.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/ec.h>
#include <openssl/pem.h>
#include <openssl/sha.h>
#include <string.h>
#include <unistd.h>

#define KEY_FILE "key.pem"

EVP_PKEY *key_load(const struct state *state, struct problem *problem)
{
    char path[PATH_MAX];
    state_path(state, KEY_FILE, path);
    int file = open(path, O_RDONLY | O_CLOEXEC); // stdio would leave a copy in its buffer
    if (file < 0) {
        problem_set(problem, "cannot read the key %.300s: %s; %s", path, strerror(errno),
                    errno == ENOENT ? "`culvert token create NAME` makes one"
                                    : "run as the user who owns it");
        return NULL;
    }
    BIO *text = BIO_new_fd(file, BIO_NOCLOSE);
    EVP_PKEY *key =
        text ? PEM_read_bio_PrivateKey(text, NULL, NULL, "") : NULL; // ask for no password
    BIO_free(text);
    close(file);
    if (!key)
        problem_set(problem,
                    "the key %.300s is damaged; restore it, or remove it and create every token "
                    "again",
                    path);
    return key;
}

static bool is_missing(const struct state *state)
{
    char path[PATH_MAX];
    state_path(state, KEY_FILE, path);
    return access(path, F_OK) != 0 && errno == ENOENT;
}

bool key_is_lost(const struct state *state, const struct token_store *store,
                 struct problem *problem)
{
    size_t count = is_missing(state) ? token_store_count_valid(store) : 0;
    if (count)
        problem_set(problem,
                    "the key %.200s/" KEY_FILE
                    " is missing, and %zu token%s work%s only with it; restore "
                    "it, or revoke and create every token again",
                    state->folder, count, count == 1 ? "" : "s", count == 1 ? "s" : "");
    return count;
}

static bool make(const struct state *state, struct problem *problem)
{
    EVP_PKEY *key = EVP_EC_gen("P-256");
    BIO *text = BIO_new(BIO_s_mem());
    bool made = key && text && PEM_write_bio_PrivateKey(text, key, NULL, NULL, 0, NULL, NULL);
    if (made) {
        char *bytes;
        long size = BIO_get_mem_data(text, &bytes);
        made = state_replace(state, KEY_FILE, bytes, (size_t)size, problem);
    } else {
        problem_set(problem, "OpenSSL cannot make a P-256 key; check its configuration");
    }
    BIO_free(text);
    EVP_PKEY_free(key);
    return made;
}

EVP_PKEY *key_load_or_make(const struct state *state, struct problem *problem)
{
    if (is_missing(state)) {
        int lock = state_lock(state, problem);
        if (lock < 0)
            return NULL;
        bool exists = !is_missing(state) || make(state, problem);
        close(lock);
        if (!exists)
            return NULL;
    }
    return key_load(state, problem);
}

bool key_fingerprint(const EVP_PKEY *key, uint8_t fingerprint[DIGEST_BYTES])
{
    uint8_t *encoded = NULL;
    int size = key ? i2d_PUBKEY(key, &encoded) : 0;
    bool done = size > 0 && SHA256(encoded, (size_t)size, fingerprint);
    OPENSSL_free(encoded);
    return done;
}
