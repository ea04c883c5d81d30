// Sets of addresses, kept as spans that neither overlap nor touch. No locking.
#pragma once
#include "base/range_index.h"
#include "base/spans.h"

void spans_add(struct range_index *set, struct span span);
void spans_remove(struct range_index *set, struct span span);
bool spans_cover(const struct range_index *set, struct span span);
uint64_t spans_bytes_in(const struct range_index *set, struct span span); // in bytes
