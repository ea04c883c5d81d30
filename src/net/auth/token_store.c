#include "net/auth/token_store.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <time.h>

#include "base/clock.h"
#include "base/numbers.h"
#include "base/quantities.h"
#include "base/text_file.h"
#include "net/auth/hex.h"

#define HEADING "culvert tokens "
#define STORE_VERSION 2
#define STORE_LIMIT (64 * MIB)
#define ENDED_KEPT 1000 // so that their holders learn why they are refused
#define TIME_FORMAT "%Y-%m-%dT%H:%M:%SZ"
#define DAMAGED "it is damaged; mend or delete that line, or restore the file"

static bool is_word(const char *text, const char *marks, size_t capacity)
{
    for (const char *at = text; *at; at++)
        if (!isalnum((unsigned char)*at) && (at == text || !strchr(marks, *at)))
            return false;
    return *text && strlen(text) < capacity;
}

bool tenant_is_valid(const char *name)
{
    return is_word(name, "._-@", TENANT_BYTES);
}

bool label_is_valid(const char *label)
{
    return is_word(label, "._-@:/", LABEL_BYTES);
}

// Such texts sort as their times do.
static void write_time(time_t from_now, char text[TIME_TEXT_BYTES])
{
    struct tm parts;
    time_t when = time(NULL) + from_now;
    strftime(text, TIME_TEXT_BYTES, TIME_FORMAT, gmtime_r(&when, &parts));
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
            reallocarray(store->records, max_u64(1, 2 * store->count), sizeof *store->records);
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
    return version && !*end ? NULL : "its heading is damaged; restore the file";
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
        } else if (strcasecmp(name, "expires") == 0) {
            valid = !*record->expires && read_time(value, record->expires);
        } else if (strcasecmp(name, "memory") == 0) {
            valid = !record->memory && size_parse(value, &record->memory) && record->memory;
        } else if (strcasecmp(name, "label") == 0) {
            valid = !*record->label && label_is_valid(value);
            snprintf(record->label, sizeof record->label, "%s", value);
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

static bool has_ended(const struct token_record *record, const char *now)
{
    return *record->revoked || (*record->expires && strcmp(record->expires, now) <= 0);
}

size_t token_store_count_valid(const struct token_store *store)
{
    char now[TIME_TEXT_BYTES];
    size_t count = 0;
    write_time(0, now);
    for (size_t i = 0; i < store->count; i++)
        count += !has_ended(&store->records[i], now);
    return count;
}

static void write_field(FILE *file, const char *name, const char *value)
{
    if (*value)
        fprintf(file, " %s=%s", name, value);
}

static void write_lines(const struct token_store *store, FILE *file)
{
    char now[TIME_TEXT_BYTES];
    size_t ended = 0;
    bool has_terms = false;
    write_time(0, now);
    for (size_t i = 0; i < store->count; i++) {
        const struct token_record *record = &store->records[i];
        ended += has_ended(record, now);
        has_terms |= record->memory || *record->expires || *record->label;
    }
    fprintf(file, HEADING "%d\n", has_terms ? STORE_VERSION : 1);
    for (size_t i = 0; i < store->count; i++) {
        const struct token_record *record = &store->records[i];
        if (has_ended(record, now) && ended-- > ENDED_KEPT)
            continue;
        char hash[2 * DIGEST_BYTES + 1];
        hex_write(record->hash, DIGEST_BYTES, hash);
        fprintf(file, "sha256=%s tenant=%s created=%s", hash, record->tenant, record->created);
        write_field(file, "revoked", record->revoked);
        write_field(file, "expires", record->expires);
        write_field(file, "label", record->label);
        if (record->memory)
            fprintf(file, " memory=%" PRIu64, record->memory);
        fputc('\n', file);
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

bool token_store_add(struct token_store *store, const struct token_terms *terms,
                     uint8_t secret[SECRET_BYTES], struct problem *problem)
{
    if (token_store_count_valid(store) >= TOKEN_LIMIT)
        return problem_set(problem, "a server can have %d tokens; revoke some", TOKEN_LIMIT);
    struct token_record *record = append(store);
    if (!record || RAND_priv_bytes(secret, SECRET_BYTES) != 1 ||
        !SHA256(secret, SECRET_BYTES, record->hash))
        return problem_set(problem, "cannot make a secret; check free memory and OpenSSL");
    snprintf(record->tenant, sizeof record->tenant, "%s", terms->tenant);
    snprintf(record->label, sizeof record->label, "%s", terms->label ? terms->label : "");
    record->memory = terms->memory;
    write_time(0, record->created);
    if (terms->lifetime_ns) // rounded up, since the present second has begun
        write_time(terms->lifetime_ns / NS_PER_S + 1, record->expires);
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
    write_time(0, record->revoked);
}

bool token_record_has_expired(const struct token_record *record)
{
    char now[TIME_TEXT_BYTES];
    write_time(0, now);
    return !*record->revoked && has_ended(record, now);
}

void token_record_id(const struct token_record *record, char id[TOKEN_ID_BYTES])
{
    hex_write(record->hash, TOKEN_ID_BYTES / 2, id);
}
