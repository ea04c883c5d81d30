#include "net/auth/credentials.h"

#include <errno.h>
#include <stdlib.h>

#include "base/config.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "base/text_file.h"

#define TOKEN_FILE_LIMIT (64 * KIB)

static void keep(struct credentials *credentials, const struct token *token)
{
    for (size_t i = 0; i < credentials->token_count; i++)
        if (memcmp(credentials->tokens[i].fingerprint, token->fingerprint, DIGEST_BYTES) == 0)
            return;
    credentials->tokens[credentials->token_count++] = *token;
}

// A line break may be inside a token, so each one reaches to the start of the next.
static bool take_tokens(char *text, const char *source, struct credentials *credentials,
                        struct problem *problem)
{
    for (char *at = text; (at = strpbrk(at, ",;"));)
        *at = ' ';
    text += strspn(text, " \t\r\n\"'");
    for (unsigned number = 1; text; number++) {
        char *next = *text ? strcasestr(text + 1, TOKEN_PREFIX) : NULL;
        if (next)
            *next = '\0';
        struct token token;
        const char *flaw = token_parse(text, &token);
        if (flaw && number == 1 && !next)
            return problem_set(problem, "the token in %.300s %s", source, flaw);
        if (flaw)
            return problem_set(problem, "token %u in %.300s %s", number, source, flaw);
        if (number > CREDENTIALS_TOKEN_LIMIT)
            return problem_set(problem, "%.300s has over %d tokens; let servers share a key",
                               source, CREDENTIALS_TOKEN_LIMIT);
        keep(credentials, &token);
        if ((text = next))
            *text = TOKEN_PREFIX[0];
    }
    return true;
}

static void blank_comments(char *text)
{
    for (char *at = text; (at = strchr(at, '#'));)
        memset(at, ' ', strcspn(at, "\n"));
}

static bool take_file(const char *path, struct credentials *credentials, struct problem *problem)
{
    char *text = text_file_read(path, TOKEN_FILE_LIMIT);
    if (!text)
        return problem_set(problem, "cannot read the token file %.300s: %s; check its path",
                           without_secret(path), text_file_error(errno));
    blank_comments(text);
    bool taken = take_tokens(text, path, credentials, problem);
    free(text);
    return taken;
}

static bool find_tokens(struct config *config, struct credentials *credentials,
                        struct problem *problem)
{
    char text[TOKEN_LIST_BYTES];
    if (setting_text(SETTING_TOKEN, text, sizeof text))
        return take_tokens(text, settings[SETTING_TOKEN].name, credentials, problem);
    if (setting_text(SETTING_TOKEN_FILE, text, PATH_MAX))
        return take_file(text, credentials, problem);
    if (*config->token)
        return take_tokens(config->token, config->path, credentials, problem);
    return !*config->token_file || take_file(config->token_file, credentials, problem);
}

bool credentials_read(struct credentials *credentials, struct problem *problem)
{
    struct config config;
    *credentials = (struct credentials){0};
    if (!config_load(&config, problem) || !find_tokens(&config, credentials, problem))
        return false;
    credentials->insecure = setting_flag(SETTING_INSECURE, flag_parse(config.insecure) > 0);
    return true;
}

bool credentials_suffice(const struct credentials *credentials, const struct address *address,
                         struct problem *problem)
{
    if (address->scheme == SCHEME_UNIX)
        return true;
    if (credentials_use_tls(credentials, address))
        return credentials->token_count ||
               problem_set(problem,
                           "it needs a token; run `culvert token create NAME` at the server, "
                           "and put the result in CULVERT_TOKEN");
    // With none the server decides, since the connection may be forwarded to its Unix socket.
    return credentials->token_count <= 1 ||
           problem_set(problem, "without TLS it cannot show which of the tokens is its own; use "
                                "tls://, or give one token");
}

bool credentials_find(const struct address *address, struct credentials *credentials,
                      struct problem *problem)
{
    *credentials = (struct credentials){0};
    return address->scheme == SCHEME_UNIX || (credentials_read(credentials, problem) &&
                                              credentials_suffice(credentials, address, problem));
}

bool credentials_use_tls(const struct credentials *credentials, const struct address *address)
{
    return address->scheme == SCHEME_TLS ||
           (address->scheme == SCHEME_VSOCK && !credentials->insecure);
}
