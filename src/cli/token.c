#include <errno.h>
#include <openssl/evp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "access/key.h"
#include "access/token_store.h"
#include "base/log.h"
#include "cli/options.h"

static bool find_fingerprint(const struct state *state, struct token *token,
                             struct problem *problem)
{
    EVP_PKEY *key = key_load_or_make(state, problem);
    bool found = key && (key_fingerprint(key, token->fingerprint) ||
                         problem_set(problem, "cannot encode the key; check OpenSSL"));
    EVP_PKEY_free(key);
    return found;
}

static bool create(const struct state *state, const char *tenant, struct problem *problem)
{
    if (!tenant_is_valid(tenant))
        usage_error(&token_command, "a tenant's name has " TENANT_RULE ", unlike '%.100s'",
                    without_secret(tenant));
    struct token token;
    struct token_store store;
    int lock = find_fingerprint(state, &token, problem) ? state_lock(state, problem) : -1;
    if (lock < 0)
        return false;
    bool stored = token_store_read(state, &store, problem) &&
                  token_store_add(&store, tenant, token.secret, problem) &&
                  token_store_write(state, &store, problem);
    close(lock);
    free(store.records);
    if (stored) {
        char text[TOKEN_TEXT_BYTES];
        token_write(&token, text);
        puts(text);
    }
    return stored;
}

static bool list(const struct state *state, struct problem *problem)
{
    struct token_store store;
    if (!token_store_read(state, &store, problem))
        return false;
    printf("%-12s  %-20s  %-20s  %s\n", "ID", "CREATED", "REVOKED", "TENANT");
    for (size_t i = 0; i < store.count; i++) {
        const struct token_record *record = &store.records[i];
        char id[TOKEN_ID_BYTES];
        token_record_id(record, id);
        printf("%-12s  %-20s  %-20s  %s\n", id, record->created,
               *record->revoked ? record->revoked : "-", record->tenant);
    }
    free(store.records);
    return true;
}

static bool is_named(const struct token_record *record, const char *name, char id[TOKEN_ID_BYTES])
{
    token_record_id(record, id);
    return strcasecmp(id, name) == 0 || strcmp(record->tenant, name) == 0;
}

static bool revoke_in(const struct state *state, struct token_store *store, const char *name,
                      struct problem *problem)
{
    char id[TOKEN_ID_BYTES];
    bool found = false;
    for (size_t i = 0; i < store->count; i++) {
        if (!is_named(&store->records[i], name, id))
            continue;
        found = true;
        if (!*store->records[i].revoked)
            token_record_revoke(&store->records[i]);
    }
    if (!found)
        return problem_set(problem,
                           "no token in %.200s has the tenant or id '%.100s'; `culvert token list` "
                           "shows them",
                           state->folder, without_secret(name));
    if (!token_store_write(state, store, problem))
        return false;
    for (size_t i = 0; i < store->count; i++)
        if (is_named(&store->records[i], name, id))
            printf("token %s of %s is revoked\n", id, store->records[i].tenant);
    return true;
}

static bool revoke_named(const struct state *state, const char *name, struct problem *problem)
{
    struct token_store store;
    int lock = state_lock(state, problem);
    if (lock < 0)
        return false;
    bool revoked =
        token_store_read(state, &store, problem) && revoke_in(state, &store, name, problem);
    close(lock);
    free(store.records);
    return revoked;
}

// Options may come before, between and after the words.
static size_t read_words(char **arguments, const char **folder, const char *words[2])
{
    struct options options = {&token_command, arguments};
    for (size_t count = 0;; words[count++] = *options.rest++) {
        while (options_remain(&options))
            if (!option_text(&options, "--state", folder))
                option_unknown(&options);
        if (count == 2)
            options_expect_end(&options);
        if (!*options.rest)
            return count;
    }
}

static int token(char **arguments)
{
    const char *folder = NULL;
    const char *words[2] = {"", ""};
    size_t count = read_words(arguments, &folder, words);
    bool creates = count == 2 && strcmp(words[0], "create") == 0;
    bool revokes = count == 2 && strcmp(words[0], "revoke") == 0;
    if (!creates && !revokes && (count != 1 || strcmp(words[0], "list") != 0))
        usage_error(&token_command, "write `culvert token` and then `create NAME`, `list`, or "
                                    "`revoke` with a NAME or an ID");
    signal(SIGXFSZ, SIG_IGN); // so that the write fails, and is reported
    struct state state;
    struct problem problem;
    bool done = state_locate(folder, &state, &problem) &&
                (creates   ? create(&state, words[1], &problem)
                 : revokes ? revoke_named(&state, words[1], &problem)
                           : list(&state, &problem));
    if (done && fflush(stdout) != 0)
        done = problem_set(&problem, "cannot print the result: %s; see `culvert token list`",
                           strerror(errno));
    if (!done)
        log_error("%s", problem.text);
    return done ? EXIT_SUCCESS : EXIT_FAILURE;
}

const struct command token_command = {
    .name = "token",
    .arguments = "[--state DIR] create NAME | list | revoke NAME | revoke ID",
    .summary = "Manage the tokens with which tenants reach this machine's server",
    .options = STATE_OPTION,
    .run = token,
};
