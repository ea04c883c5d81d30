// Compresses one subflow's pieces with LZ4, for as long as that measures faster than not doing so.
#pragma once
#include "net/link/format.h"

// Starts zeroed.
struct packer {
    char *packed;
    double wire_ns, wire_bytes; // sums over recent pieces, the older ones fading
    double pack_ns_per_byte;    // this and the ratio are from the last attempt
    double ratio;
    int64_t wire_ns_until_probe;
};

void packer_close(struct packer *packer);

// The size of the block that is now in `packed`, or 0 if the bytes should go as they are.
size_t packer_pack(struct packer *packer, const char *bytes, size_t size);

// Reports how long the connection took to accept a piece of `size` bytes, packed or not.
void packer_note_wire(struct packer *packer, size_t size, int64_t ns);

// False unless the block holds exactly `size` bytes. It never writes beyond them.
bool unpack(const char *packed, size_t packed_size, char *bytes, size_t size);
