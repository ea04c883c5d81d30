#pragma once
#include <stddef.h>
#include <stdint.h>

// Writes two digits for each byte, and a terminator.
void hex_write(const uint8_t *bytes, size_t size, char *text);

// Reads two digits, in any case, for each byte. Returns what follows them, or NULL.
const char *hex_read(const char *text, uint8_t *bytes, size_t size);
