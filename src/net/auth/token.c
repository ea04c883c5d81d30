#include "net/auth/token.h"

#include <ctype.h>
#include <stdbool.h>
#include <string.h>
#include <strings.h>

#include "net/auth/hex.h"

#define FAMILY "culvert"

void token_write(const struct token *token, char text[TOKEN_TEXT_BYTES])
{
    text = stpcpy(text, TOKEN_PREFIX);
    hex_write(token->secret, SECRET_BYTES, text);
    text[2 * SECRET_BYTES] = '-';
    hex_write(token->fingerprint, DIGEST_BYTES, text + 2 * SECRET_BYTES + 1);
}

const char *token_parse(const char *text, struct token *token)
{
    // Mail wraps long lines, and some files of variables keep their quotes.
    char bare[TOKEN_TEXT_BYTES + 1] = "";
    for (size_t used = 0; *text && used < TOKEN_TEXT_BYTES; text++)
        if (!isspace((unsigned char)*text) && *text != '"' && *text != '\'')
            bare[used++] = *text;
    if (!*bare)
        return "is empty; put there what `culvert token create` printed at the server";
    if (strncasecmp(bare, TOKEN_PREFIX, strlen(TOKEN_PREFIX)) != 0) {
        bool later = strncasecmp(bare, FAMILY, strlen(FAMILY)) == 0 &&
                     isdigit((unsigned char)bare[strlen(FAMILY)]);
        return later ? "is a token of a newer release; upgrade culvert here"
                     : "does not start with " TOKEN_PREFIX
                       "; use what `culvert token create` printed at the server";
    }
    const char *rest = hex_read(bare + strlen(TOKEN_PREFIX), token->secret, SECRET_BYTES);
    rest = rest && *rest == '-' ? hex_read(rest + 1, token->fingerprint, DIGEST_BYTES) : NULL;
    return rest && !*rest ? NULL : "is not one whole token; copy it again, with nothing else";
}
