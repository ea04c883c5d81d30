// Sizes and durations as people write them, in any case, with or without a space or a fraction.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// "8g", "8 GiB", "1.5GB" or "4096". Every unit is a power of 1024, and a bare number counts bytes.
bool size_parse(const char *text, uint64_t *bytes);

// "250ms", "60s", "5 min", "1h30m" or "2 days". A bare number counts seconds.
bool duration_parse(const char *text, int64_t *ns);
