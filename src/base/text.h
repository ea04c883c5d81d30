// Users' text on its way to a log, a terminal or JSON, where it must stay text.
#pragma once
#include <stdbool.h>
#include <stdio.h>

enum text_style {
    TEXT_PLAIN, // a control character, or a byte that is not UTF-8, becomes \xNN
    TEXT_JSON,  // for inside quotes; a byte that is not UTF-8 is read as Latin-1
    TEXT_LABEL, // for a metric's label; a control character or such a byte becomes U+FFFD
};

// Writes as much of the text as fits, and a terminator. Returns its length.
size_t text_escape(const char *text, enum text_style style, char *out, size_t capacity);

void text_print(FILE *out, const char *text, enum text_style style);
bool text_is_utf8(const char *text);

// Prints a JSON string, with its quotes.
void print_json_string(const char *text);
