#include "cli/print.h"

#include <stdio.h>

#include "base/utf8.h"

#define DELETE 0x7f

void print_plain(const char *text)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0) // a C1 control in UTF-8
            printf("\\x%02x", *++at);
        else if (*at < ' ' || *at == DELETE)
            printf("\\x%02x", *at);
        else
            putchar(*at);
    }
}

void print_json_string(const char *text)
{
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        uint32_t code;
        size_t length = utf8_decode((const char *)at, &code);
        if (length)
            at += length - 1;
        else
            code = *at;
        if (code > 0xffff)
            printf("\\u%04x\\u%04x", 0xd800 + ((code - 0x10000) >> 10), 0xdc00 + (code & 0x3ff));
        else if (code < ' ' || code >= DELETE || code == '"' || code == '\\')
            printf("\\u%04x", code);
        else
            putchar(*at);
    }
    putchar('"');
}
