// Printing text that came from elsewhere, on standard output.
#pragma once

// Control characters are escaped.
void print_plain(const char *text);

// With its quotes. Bytes that are not UTF-8 are read as Latin-1, so the result is always valid.
void print_json_string(const char *text);
