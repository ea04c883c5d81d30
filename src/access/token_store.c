#include "access/token_store.h"

#include <ctype.h>
#include <errno.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

#include "access/hex.h"
#include "base/numbers.h"
#include "base/text_file.h"

#define HEADING "culvert tokens "
#define STORE_VERSION 1
#define STORE_LIMIT (32 * MIB)
#define REVOKED_KEPT 1000 // so that their holders learn why they are refused
#define TIME_FORMAT "%Y-%m-%dT%H:%M:%SZ"
#define DAMAGED "it is damaged; mend or delete that line, or restore the file"

bool tenant_is_valid(const char *name)
{
    for (const char *at = name; *at; at++)
        if (!isalnum((unsigned char)*at) && (at == name || !strchr("._-@", *at)))
            return false;
    return *name && strlen(name) < TENANT_BYTES;
}

static void write_now(char text[TIME_TEXT_BYTES])
{
    struct tm parts;
    time_t now = time(NULL);
    strftime(text, TIME_TEXT_BYTES, TIME_FORMAT, gmtime_r(&now, &parts));
}

static bool read_time(const char *value, char text[TIME_TEXT_BYTES])
{
    struct tm parts = {0};
    const char *rest = strptime(value, TIME_FORMAT, &parts);
    return rest && !*rest && strftime(text, TIME_TEXT_BYTES, TIME_FORMAT, &parts);
}

static struct token_record *append(struct token_store *store)
{
    if ((store->count & (store->count - 1)) == 0) { // the room is the next power of two
        void *more =
            reallocarray(store->records, larger(1, 2 * store->count), sizeof *store->records);
        if (!more)
            return NULL;
        store->records = more;
    }
    return memset(&store->records[store->count++], 0, sizeof *store->records);
}

// Each of these returns NULL, or what is wrong and how to mend it.
static const char *read_heading(const char *line)
{
    char *end;
    if (strncasecmp(line, HEADING, strlen(HEADING)) != 0)
        return "it lacks the heading '" HEADING "1'; restore the file";
    unsigned long version = strtoul(line + strlen(HEADING), &end, 10);
    if (version > STORE_VERSION)
        return "a newer release wrote this file; upgrade culvert";
    return version == STORE_VERSION && !*end ? NULL : "its heading is damaged; restore the file";
}

static const char *read_record(char *line, struct token_record *record)
{
    bool has_hash = false;
    char *rest;
    for (char *name = strtok_r(line, " \t", &rest); name; name = strtok_r(NULL, " \t", &rest)) {
        char *value = strchr(name, '=');
        if (!value)
            return DAMAGED;
        *value++ = '\0';
        bool valid;
        if (strcasecmp(name, "sha256") == 0) {
            const char *end = has_hash ? NULL : hex_read(value, record->hash, DIGEST_BYTES);
            valid = has_hash = end && !*end;
        } else if (strcasecmp(name, "tenant") == 0) {
            valid = !*record->tenant && tenant_is_valid(value);
            snprintf(record->tenant, sizeof record->tenant, "%s", value);
        } else if (strcasecmp(name, "created") == 0) {
            valid = read_time(value, record->created);
        } else if (strcasecmp(name, "revoked") == 0) {
            valid = read_time(value, record->revoked);
        } else {
            return "it has a field that only a newer release knows; upgrade culvert";
        }
        if (!valid)
            return DAMAGED;
    }
    return has_hash && *record->tenant && *record->created ? NULL : DAMAGED;
}

static const char *read_lines(char *text, struct token_store *store, unsigned *number)
{
    bool has_heading = false;
    for (*number = 1; text; ++*number) {
        char *line = strsep(&text, "\n");
        *strchrnul(line, '#') = '\0';
        line = text_trim(line);
        if (!*line)
            continue;
        const char *flaw;
        if (has_heading) {
            struct token_record *record = append(store);
            flaw = record ? read_record(line, record) : "there is no memory for it; free some";
        } else {
            flaw = read_heading(line);
            has_heading = true;
        }
        if (flaw)
            return flaw;
    }
    if (has_heading)
        return NULL;
    *number = 1;
    return "the file is empty; restore it, or remove it to start with no tokens";
}

bool token_store_read(const struct state *state, struct token_store *store, struct problem *problem)
{
    char path[PATH_MAX];
    state_path(state, TOKEN_STORE_FILE, path);
    *store = (struct token_store){0};
    char *text = text_file_read(path, STORE_LIMIT);
    if (!text)
        return errno == ENOENT ||
               problem_set(problem, "cannot read %.300s: %s; check its owner, or restore it", path,
                           text_file_error(errno));
    unsigned number;
    const char *flaw = read_lines(text, store, &number);
    free(text);
    if (!flaw)
        return true;
    free(store->records);
    *store = (struct token_store){0};
    return problem_set(problem, "%.300s, line %u: %s", path, number, flaw);
}

static void write_lines(const struct token_store *store, FILE *file)
{
    size_t revoked = 0;
    for (size_t i = 0; i < store->count; i++)
        revoked += store->records[i].revoked[0] != '\0';
    fprintf(file, HEADING "%d\n", STORE_VERSION);
    for (size_t i = 0; i < store->count; i++) {
        const struct token_record *record = &store->records[i];
        if (*record->revoked && revoked-- > REVOKED_KEPT)
            continue;
        char hash[2 * DIGEST_BYTES + 1];
        hex_write(record->hash, DIGEST_BYTES, hash);
        fprintf(file, "sha256=%s tenant=%s created=%s%s%s\n", hash, record->tenant, record->created,
                *record->revoked ? " revoked=" : "", record->revoked);
    }
}

bool token_store_write(const struct state *state, const struct token_store *store,
                       struct problem *problem)
{
    char *text = NULL;
    size_t size;
    bool composed = false;
    FILE *file = open_memstream(&text, &size);
    if (file) {
        write_lines(store, file);
        composed = !ferror(file);
        composed &= fclose(file) == 0;
    }
    bool written = composed ? state_replace(state, TOKEN_STORE_FILE, text, size, problem)
                            : problem_set(problem, "there is no memory for the tokens; free some");
    free(text);
    return written;
}

bool token_store_add(struct token_store *store, const char *tenant, uint8_t secret[SECRET_BYTES],
                     struct problem *problem)
{
    if (store->count >= TOKEN_LIMIT)
        return problem_set(problem, "a server can have %d tokens; revoke some", TOKEN_LIMIT);
    struct token_record *record = append(store);
    if (!record || RAND_priv_bytes(secret, SECRET_BYTES) != 1 ||
        !SHA256(secret, SECRET_BYTES, record->hash))
        return problem_set(problem, "cannot make a secret; check free memory and OpenSSL");
    snprintf(record->tenant, sizeof record->tenant, "%s", tenant);
    write_now(record->created);
    return true;
}

const struct token_record *token_store_find(const struct token_store *store,
                                            const uint8_t secret[SECRET_BYTES])
{
    uint8_t hash[DIGEST_BYTES];
    if (!SHA256(secret, SECRET_BYTES, hash))
        return NULL;
    for (size_t i = 0; i < store->count; i++)
        if (CRYPTO_memcmp(store->records[i].hash, hash, sizeof hash) == 0)
            return &store->records[i];
    return NULL;
}

void token_record_revoke(struct token_record *record)
{
    write_now(record->revoked);
}

void token_record_id(const struct token_record *record, char id[TOKEN_ID_BYTES])
{
    hex_write(record->hash, TOKEN_ID_BYTES / 2, id);
}
