// The link's bulk transfers, which read and write host memory in place, and so are kept count of.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

void bulk_send(const void *bytes, size_t size);
uint64_t bulk_expect(void *bytes, size_t size);
uint64_t bulk_last_expected(void);
bool bulk_has_landed(uint64_t number);
void bulk_await_all(void);

// Takes in a transfer for which there is no place.
void bulk_discard(size_t size);

// Whether a transfer that is still landing overlaps the bytes, or too many are.
bool bulk_must_wait(const void *bytes, size_t size);

// Unmaps pages once the transfers so far have finished.
void unmap_after_bulk(void *pages, size_t size);
void unmap_what_is_due(void);

// The link's best so far, over the time in which it carried LINK_SAMPLE_BYTES; zero until then.
// Call it whenever the link has had news.
double bulk_best_ns_per_byte(void);
