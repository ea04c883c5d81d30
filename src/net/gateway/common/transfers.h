// Moves the bytes of regions: as they are while copy-only, and as lists of changes once coherent.
#pragma once
#include "coherence/publisher.h"
#include "net/gateway/common/packet.h"
#include "net/gateway/common/regions.h"

extern struct publisher publisher;

// Called with what is sent, which may hold addresses. May be null.
extern void (*transfers_inspect)(const void *bytes, size_t size);

// Sends the copy-only parts of the span. Unless `in_bulk`, they land before any later packet.
void transfers_send_plain(struct span span, bool in_bulk);

// Gives the publisher all of the index's bytes in the span, changed or not.
void transfers_publish_whole(const struct range_index *index, struct span span);

// One pass of the publisher over coherent memory. True if anything had changed.
bool transfers_search(void);

// Whether it is time to publish though no call asks for it: a look has found changes.
bool transfers_poll(void);

// For PACKET_WRITE, PACKET_BULK and PACKET_CHANGES. False if the packet has to wait. Only the far
// side can send to memory that is unmapped, when it has yet to hear of that.
bool transfers_receive(const struct packet *packet, size_t payload_size, bool may_be_unmapped);
