// Who leaves when too many connections have yet to identify themselves.
#pragma once
#include <stddef.h>
#include <stdint.h>

// `sources` are those of struct peer, the oldest first. Picks the oldest connection of the source
// that has the most, so that a flood displaces only itself.
size_t crowd_pick(const uint64_t *sources, size_t count);
