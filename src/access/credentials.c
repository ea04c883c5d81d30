#include "access/credentials.h"

#include <errno.h>
#include <stdlib.h>

#include "base/config.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "base/text_file.h"

#define TOKEN_FILE_LIMIT (64 * KIB)

static bool take_token(const char *text, const char *source, struct credentials *credentials,
                       struct problem *problem)
{
    const char *flaw = token_parse(text, &credentials->token);
    credentials->has_token = !flaw;
    return !flaw || problem_set(problem, "the token in %.300s %s", source, flaw);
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
    bool taken = take_token(text, path, credentials, problem);
    free(text);
    return taken;
}

static bool find_token(const struct config *config, struct credentials *credentials,
                       struct problem *problem)
{
    char text[PATH_MAX];
    if (setting_text(SETTING_TOKEN, text, sizeof text))
        return take_token(text, settings[SETTING_TOKEN].name, credentials, problem);
    if (setting_text(SETTING_TOKEN_FILE, text, sizeof text))
        return take_file(text, credentials, problem);
    if (*config->token)
        return take_token(config->token, config->path, credentials, problem);
    return !*config->token_file || take_file(config->token_file, credentials, problem);
}

bool credentials_find(const struct address *address, struct credentials *credentials,
                      struct problem *problem)
{
    struct config config;
    *credentials = (struct credentials){0};
    if (address->scheme == SCHEME_UNIX)
        return true;
    if (!config_read(&config, problem) || !find_token(&config, credentials, problem))
        return false;
    credentials->insecure = setting_flag(SETTING_INSECURE, flag_parse(config.insecure) > 0);
    // Without TLS the server decides, since the connection may be forwarded to its Unix socket.
    if (credentials->has_token || !credentials_use_tls(credentials, address))
        return true;
    return problem_set(problem, "it needs a token; run `culvert token create NAME` at the server, "
                                "and put the result in CULVERT_TOKEN");
}

bool credentials_use_tls(const struct credentials *credentials, const struct address *address)
{
    return address->scheme == SCHEME_TLS ||
           (address->scheme == SCHEME_VSOCK && !credentials->insecure);
}
