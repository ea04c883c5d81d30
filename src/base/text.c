#include "base/text.h"

#include "base/numbers.h"

#define TEXT_ESCAPED_BYTES 7 // the most that one character takes, with a terminator

// Returns the length of the first character in bytes, or 0 if it is not valid UTF-8.
static size_t utf8_decode(const char *text, uint32_t *code)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *at = (const unsigned char *)text;
    *code = *at;
    if (*at < 0x80)
        return 1;
    if (*at < 0xc0 || *at >= 0xf8)
        return 0;
    size_t length = *at < 0xe0 ? 2 : *at < 0xf0 ? 3 : 4;
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (at[i] & 0x3f);
    }
    return *code < least[length] || *code > 0x10ffff || *code >> 11 == 0xd800 >> 11 ? 0 : length;
}

// JSON keeps characters beyond 16 bits as they are: container engines read it with a YAML parser,
// which refuses surrogates.
static const char *escape_next(const char *text, enum text_style style,
                               char out[TEXT_ESCAPED_BYTES])
{
    uint32_t code;
    size_t length = utf8_decode(text, &code);
    code = length ? code : (uint8_t)*text;
    bool is_unsafe = !length || code < ' ' || (code >= 0x7f && code < 0xa0);
    if (style == TEXT_JSON &&
        (is_unsafe || code == '"' || code == '\\' || (code > '~' && code <= 0xffff)))
        snprintf(out, TEXT_ESCAPED_BYTES, "\\u%04x", (uint16_t)code);
    else if (style == TEXT_LABEL && (code == '\n' || code == '"' || code == '\\'))
        snprintf(out, TEXT_ESCAPED_BYTES, "\\%c", code == '\n' ? 'n' : (int)code);
    else if (is_unsafe && style == TEXT_LABEL)
        snprintf(out, TEXT_ESCAPED_BYTES, "\ufffd");
    else if (is_unsafe)
        snprintf(out, TEXT_ESCAPED_BYTES, "\\x%02x", (uint8_t)*text);
    else
        *(char *)mempcpy(out, text, length) = '\0';
    return text + (is_unsafe && style == TEXT_PLAIN ? 1 : max_u64(length, 1));
}

size_t text_escape(const char *text, enum text_style style, char *out, size_t capacity)
{
    size_t size = 0;
    for (*out = '\0'; *text && capacity - size >= TEXT_ESCAPED_BYTES; size += strlen(out + size))
        text = escape_next(text, style, out + size);
    return size;
}

void text_print(FILE *out, const char *text, enum text_style style)
{
    for (char character[TEXT_ESCAPED_BYTES]; *text; fputs(character, out))
        text = escape_next(text, style, character);
}

bool text_is_utf8(const char *text)
{
    uint32_t code;
    for (size_t length; *text && (length = utf8_decode(text, &code));)
        text += length;
    return !*text;
}

void print_json_string(const char *text)
{
    putchar('"');
    text_print(stdout, text, TEXT_JSON);
    putchar('"');
}
