// Uploads that were sent while work ahead of them in their stream may be waiting for the program,
// which may then still write to their source. A snapshot of each is kept until its turn has come.
#pragma once
#include "net/gateway/common/packet.h"
#include "protocol/memory_commands.h"

void early_upload_add(const struct memory_command *command);

// Drops the uploads whose fence lies in the span. Returns their size.
uint64_t early_uploads_retire(struct span fences);

// Publishes what the program has written to any source since it was sent.
void early_uploads_recheck(void);

// What the other side wrote is no change of the program's. The packet has been received.
void early_uploads_note_arrival(const struct packet *packet, size_t payload_size);
