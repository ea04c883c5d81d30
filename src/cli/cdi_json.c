#include "cli/cdi_json.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define SPACE " \t\r\n"
#define UNIT_DIGITS 4

static const char *past_space(const char *at)
{
    return at + strspn(at, SPACE);
}

static const char *past_mark(const char *at, char mark)
{
    return at && *past_space(at) == mark ? past_space(past_space(at) + 1) : NULL;
}

static const char *past_string(const char *at)
{
    if (!at || *at != '"')
        return NULL;
    for (at++; *at && *at != '"'; at++)
        at += at[0] == '\\' && at[1];
    return *at ? at + 1 : NULL;
}

static const char *past_value(const char *at)
{
    if (at && !strchr("\"[{", *at))
        return at + strcspn(at, ",]}" SPACE);
    for (size_t depth = 0; at && *at;) {
        depth += *at == '[' || *at == '{';
        depth -= *at == ']' || *at == '}';
        at = *at == '"' ? past_string(at) : at + 1;
        if (!depth)
            return at;
    }
    return NULL;
}

const char *json_first(const char *array)
{
    return past_mark(array, '[');
}

const char *json_next(const char *element)
{
    return past_mark(past_value(element), ',');
}

const char *json_member(const char *object, const char *name)
{
    for (const char *at = past_mark(object, '{'); at; at = json_next(at)) {
        char *key = json_string(at);
        bool matches = key && strcmp(key, name) == 0;
        free(key);
        at = past_mark(past_string(at), ':');
        if (matches)
            return at;
    }
    return NULL;
}

// The value of \uXXXX, or zero.
static uint32_t unit_at(const char *at)
{
    char digits[UNIT_DIGITS + 1] = "";
    if (strncmp(at, "\\u", 2) != 0)
        return 0;
    for (size_t i = 0; i < UNIT_DIGITS; i++)
        if (!isxdigit((unsigned char)(digits[i] = at[2 + i])))
            return 0;
    return (uint32_t)strtoul(digits, NULL, 16);
}

// Steps over an escape, and returns its character or zero.
static uint32_t take_escape(const char **at)
{
    static const char letters[] = "\"\\/bfnrt";
    const char *letter = strchr(letters, (*at)[1]);
    uint32_t code = letter ? (uint32_t) "\"\\/\b\f\n\r\t"[letter - letters] : unit_at(*at);
    if (!code)
        return 0;
    *at += letter ? 2 : 2 + UNIT_DIGITS;
    uint32_t lower = (code & 0xfc00) == 0xd800 ? unit_at(*at) : 0;
    if ((lower & 0xfc00) != 0xdc00)
        return code;
    *at += 2 + UNIT_DIGITS;
    return 0x10000 + ((code & 0x3ff) << 10 | (lower & 0x3ff));
}

static char *encode(char *out, uint32_t code)
{
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    int tail = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)(leads[tail] | code >> 6 * tail);
    while (tail--)
        *out++ = (char)(0x80 | (code >> 6 * tail & 0x3f));
    return out;
}

char *json_string(const char *value)
{
    const char *end = past_string(value);
    char *text = end ? calloc(1, (size_t)(end - value)) : NULL;
    if (!text)
        return NULL;
    char *out = text;
    for (const char *at = value + 1; at < end - 1;) {
        if (*at != '\\') {
            *out++ = *at++;
            continue;
        }
        uint32_t code = take_escape(&at);
        if (!code) {
            free(text);
            return NULL;
        }
        out = encode(out, code);
    }
    return text;
}
