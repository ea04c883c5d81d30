#include "cli/print.h"

#include <stdio.h>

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
        if (*at < ' ' || *at >= DELETE || *at == '"' || *at == '\\')
            printf("\\u%04x", *at);
        else
            putchar(*at);
    }
    putchar('"');
}
