// Moves the bytes of regions: as they are while hidden, and as lists of changes once exposed.
#pragma once
#include "bridge/parcel.h"
#include "bridge/regions.h"

// Called with what is sent, which may hold addresses. May be null.
extern void (*transfers_inspect)(const void *bytes, size_t size);

// Sends the hidden parts of the span. Unless `in_bulk`, they land before any later parcel.
void transfers_send_hidden(struct span span, bool in_bulk);

// Sends all of the exposed parts of the span, changed or not.
void transfers_send_exposed(struct span span);

// Sends what has changed in exposed memory. Small regions, where flags are, go last.
bool transfers_send_changes(void);

// Whether it is time to send changes though no call asks for them: some were found in a look at the
// small regions or, rarely, at the large ones. Looking takes a bounded share of the time.
bool transfers_poll(void);

// For PARCEL_WRITE, PARCEL_BULK and PARCEL_CHANGES. False if the parcel has to wait. Only the far
// side can send to memory that is unmapped, when it has yet to hear of that.
bool transfers_receive(const struct parcel *parcel, size_t payload_size, bool may_be_unmapped);

// As the link's, but these keep count.
void bulk_send(const void *bytes, size_t size);
uint64_t bulk_expect(void *bytes, size_t size);
uint64_t bulk_last_expected(void);
bool bulk_has_landed(uint64_t number);
void bulk_await_all(void);

// Whether a transfer that is still landing overlaps the bytes, or too many are.
bool bulk_must_wait(const void *bytes, size_t size);

// Unmaps pages once the transfers so far have finished.
void unmap_after_bulk(void *pages, size_t size);
void unmap_what_is_due(void);
