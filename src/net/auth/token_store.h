// The server's file of tokens. After its heading, each line describes one, as NAME=VALUE fields:
//
//     culvert tokens 1
//     sha256=HASH tenant=alice created=2026-01-31T12:00:00Z revoked=2026-02-01T08:30:00Z
//
// Version 2 adds memory=BYTES, expires=TIME and label=TEXT, and is written only while some token
// has one of them. A later release may add fields. They may restrict a token, so an unknown one is
// never skipped.
#pragma once
#include "net/auth/state.h"
#include "net/auth/token.h"

#define TOKEN_STORE_FILE "tokens"
#define TOKEN_LIMIT 100000
#define TENANT_BYTES 64
#define TOKEN_ID_BYTES 13
#define TIME_TEXT_BYTES 21
#define LABEL_BYTES 128

struct token_record {
    uint8_t hash[DIGEST_BYTES]; // of the secret
    char tenant[TENANT_BYTES];
    char created[TIME_TEXT_BYTES];
    char revoked[TIME_TEXT_BYTES]; // empty while it is valid
    char expires[TIME_TEXT_BYTES]; // empty if it never does
    char label[LABEL_BYTES];
    uint64_t memory; // GPU memory, summed over its processes; zero is no limit
};

struct token_store {
    struct token_record *records; // the oldest first; the owner frees them
    size_t count;
};

// Having no file is having no tokens. A failure leaves nothing to free.
bool token_store_read(const struct state *state, struct token_store *store,
                      struct problem *problem);

// Hold the state's lock from reading to writing. Of ended tokens, only the newest are kept.
bool token_store_write(const struct state *state, const struct token_store *store,
                       struct problem *problem);

// Zero and NULL leave a term out.
struct token_terms {
    const char *tenant;
    const char *label;
    uint64_t memory;
    int64_t lifetime_ns;
};

// Makes a new secret and its record.
bool token_store_add(struct token_store *store, const struct token_terms *terms,
                     uint8_t secret[SECRET_BYTES], struct problem *problem);

const struct token_record *token_store_find(const struct token_store *store,
                                            const uint8_t secret[SECRET_BYTES]);

size_t token_store_count_valid(const struct token_store *store);

void token_record_revoke(struct token_record *record);
bool token_record_has_expired(const struct token_record *record);

// The start of the hash, which is no secret.
void token_record_id(const struct token_record *record, char id[TOKEN_ID_BYTES]);

// A tenant's name is also that of a folder.
#define TENANT_RULE "up to 63 letters, digits and . _ - @, starting with a letter or digit"
bool tenant_is_valid(const char *name);

#define LABEL_RULE "up to 127 letters, digits and . _ - @ : /, starting with a letter or digit"
bool label_is_valid(const char *label);
