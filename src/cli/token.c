#include <errno.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "cli/common/options.h"
#include "net/auth/key.h"
#include "net/auth/token_store.h"
#include "protocol/greeting.h"

#define LONGEST_LIFETIME_NS (NS_PER_S * 3600 * 24 * 3650)

struct order {
    const char *folder;
    const char *words[2];
    size_t word_count;
    struct token_terms terms;
};

static bool find_fingerprint(const struct state *state, struct token *token,
                             struct problem *problem)
{
    struct token_store store;
    if (token_store_read(state, &store, problem) && key_is_lost(state, &store, problem))
        log_warn("a new key is made: %s", problem->text);
    free(store.records);
    EVP_PKEY *key = key_load_or_make(state, problem);
    bool found = key && (key_fingerprint(key, token->fingerprint) ||
                         problem_set(problem, "cannot encode the key; check OpenSSL"));
    EVP_PKEY_free(key);
    return found;
}

static bool create(const struct state *state, const struct token_terms *terms,
                   struct problem *problem)
{
    if (!tenant_is_valid(terms->tenant))
        usage_error(&token_command, "a tenant's name has " TENANT_RULE ", unlike '%.100s'",
                    without_secret(terms->tenant));
    struct token token;
    struct token_store store;
    int lock = find_fingerprint(state, &token, problem) ? state_lock(state, problem) : -1;
    if (lock < 0)
        return false;
    bool stored = token_store_read(state, &store, problem) &&
                  token_store_add(&store, terms, token.secret, problem) &&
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

static const char *or_dash(const char *text)
{
    return *text ? text : "-";
}

static bool list(const struct state *state, struct problem *problem)
{
    struct token_store store;
    if (!token_store_read(state, &store, problem))
        return false;
    printf("%-12s  %-20s  %-20s  %-12s  %-10s  %-20s  %s\n", "ID", "CREATED", "REVOKED", "TENANT",
           "MEMORY", "EXPIRES", "LABEL");
    for (size_t i = 0; i < store.count; i++) {
        const struct token_record *record = &store.records[i];
        char id[TOKEN_ID_BYTES];
        token_record_id(record, id);
        char memory[32] = "-";
        if (record->memory)
            snprintf(memory, sizeof memory, "%" PRIu64 "MiB", record->memory / MIB);
        printf("%-12s  %-20s  %-20s  %-12s  %-10s  %-20s  %s\n", id, record->created,
               or_dash(record->revoked), record->tenant, memory, or_dash(record->expires),
               or_dash(record->label));
    }
    free(store.records);
    return true;
}

// With both a name and a label, a token must have both.
static bool is_named(const struct token_record *record, const struct token_terms *named,
                     char id[TOKEN_ID_BYTES])
{
    const char *name = named->tenant;
    token_record_id(record, id);
    return (!named->label || strcmp(record->label, named->label) == 0) &&
           (!name || strcasecmp(id, name) == 0 || strcmp(record->tenant, name) == 0);
}

static bool revoke_in(const struct state *state, struct token_store *store,
                      const struct token_terms *named, struct problem *problem)
{
    char id[TOKEN_ID_BYTES];
    bool found = false;
    for (size_t i = 0; i < store->count; i++) {
        if (!is_named(&store->records[i], named, id))
            continue;
        found = true;
        if (!*store->records[i].revoked)
            token_record_revoke(&store->records[i]);
    }
    if (!found && named->label)
        return problem_set(
            problem, "no such token in %.200s has the label '%s'; `culvert token list` shows them",
            state->folder, named->label);
    if (!found)
        return problem_set(problem,
                           "no token in %.200s has the tenant or id '%.100s'; `culvert token list` "
                           "shows them",
                           state->folder, without_secret(named->tenant));
    if (!token_store_write(state, store, problem))
        return false;
    for (size_t i = 0; i < store->count; i++)
        if (is_named(&store->records[i], named, id))
            printf("token %s of %s is revoked\n", id, store->records[i].tenant);
    return true;
}

static bool revoke_named(const struct state *state, const struct token_terms *named,
                         struct problem *problem)
{
    struct token_store store;
    int lock = state_lock(state, problem);
    if (lock < 0)
        return false;
    bool revoked =
        token_store_read(state, &store, problem) && revoke_in(state, &store, named, problem);
    close(lock);
    free(store.records);
    return revoked;
}

static bool terms_option(struct options *options, struct token_terms *terms)
{
    const char *memory;
    if (option_text(options, "--memory", &memory)) {
        if (!memory_limit_parse(memory, &terms->memory))
            usage_error(&token_command, "--memory '%.60s' is " MEMORY_LIMIT_FLAW,
                        without_secret(memory));
    } else if (option_duration(options, "--expires", LONGEST_LIFETIME_NS, &terms->lifetime_ns)) {
        if (terms->lifetime_ns < NS_PER_S)
            usage_error(&token_command,
                        "--expires needs at least 1s; leave it out for a token that lasts");
    } else if (option_text(options, "--label", &terms->label)) {
        if (!label_is_valid(terms->label))
            usage_error(&token_command, "a label has " LABEL_RULE ", unlike '%.150s'",
                        without_secret(terms->label));
    } else {
        return false;
    }
    return true;
}

// Options may come before, between and after the words.
static void read_order(char **arguments, struct order *order)
{
    struct options options = {&token_command, arguments};
    for (;; order->words[order->word_count++] = *options.rest++) {
        while (options_remain(&options))
            if (!option_text(&options, "--state", &order->folder) &&
                !terms_option(&options, &order->terms))
                option_unknown(&options);
        if (order->word_count == COUNT_OF(order->words))
            options_expect_end(&options);
        if (!*options.rest)
            return;
    }
}

static int token(char **arguments)
{
    struct order order = {.words = {""}};
    struct token_terms *terms = &order.terms;
    read_order(arguments, &order);
    terms->tenant = order.words[1];
    bool creates = terms->tenant && strcmp(order.words[0], "create") == 0;
    bool revokes = (terms->tenant || terms->label) && strcmp(order.words[0], "revoke") == 0;
    if (!creates && !revokes &&
        (terms->tenant || terms->label || strcmp(order.words[0], "list") != 0))
        usage_error(&token_command, "write `culvert token` and then `create NAME`, `list`, or "
                                    "`revoke` with a NAME, an ID or --label LABEL");
    if (!creates && (terms->memory || terms->lifetime_ns))
        usage_error(&token_command, "--memory and --expires are for `create`; leave them out");
    signal(SIGXFSZ, SIG_IGN); // so that the write fails, and is reported
    struct state state;
    struct problem problem;
    bool done = state_locate(order.folder, &state, &problem) &&
                (creates   ? create(&state, terms, &problem)
                 : revokes ? revoke_named(&state, terms, &problem)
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
    .arguments = "[--state DIR] create NAME [--memory SIZE] [--expires DURATION] [--label LABEL]\n"
                 "        | list | revoke NAME | revoke ID | revoke --label LABEL",
    .summary = "Manage the tokens with which tenants reach this machine's server",
    .options = STATE_OPTION
    "  --memory SIZE  let the token's processes hold at most this much GPU memory together\n"
    "  --expires DURATION\n"
    "                 end the token, and its programs' use of the GPU, after this long\n"
    "  --label LABEL  mark a new token, such as with its job, or revoke those so marked\n",
    .run = token,
};
