#include "net/link/compression.h"

#include <lz4.h>
#include <stdlib.h>

#include "base/clock.h"

#define SAMPLE_BYTES (16 * KIB)
#define FADE (15.0 / 16)
// Probes get one part in this many of the time spent sending. The cap on their distance keeps one
// that was interrupted from putting off the next.
#define PROBE_SHARE 200
#define LONGEST_PROBE_GAP_NS (50 * NS_PER_MS)
// Packing must save this share of the time, since the receiver has to unpack.
#define LEAST_GAIN 0.125

void packer_close(struct packer *packer)
{
    free(packer->packed);
}

static size_t attempt(struct packer *packer, const char *bytes, size_t size)
{
    int64_t began = clock_ns();
    size_t packed_size = LZ4_compress_default(bytes, packer->packed, size, size - 1);
    int64_t ns = clock_ns() - began;
    packer->pack_ns_per_byte = (double)ns / size;
    packer->ratio = packed_size ? (double)packed_size / size : 1;
    packer->wire_ns_until_probe = min_u64(ns * PROBE_SHARE, LONGEST_PROBE_GAP_NS);
    return packed_size;
}

static bool pays(const struct packer *packer)
{
    double plain = packer->wire_ns / packer->wire_bytes;
    return packer->pack_ns_per_byte + packer->ratio * plain < (1 - LEAST_GAIN) * plain;
}

size_t packer_pack(struct packer *packer, const char *bytes, size_t size)
{
    if (size < SAMPLE_BYTES || packer->wire_bytes == 0)
        return 0;
    if (!packer->packed) {
        if (!(packer->packed = malloc(PIECE_BYTES)))
            return 0;
        packer->ratio = 1;
    }
    if (!pays(packer) && packer->wire_ns_until_probe <= 0)
        attempt(packer, bytes + (size - SAMPLE_BYTES) / 2, SAMPLE_BYTES);
    return pays(packer) ? attempt(packer, bytes, size) : 0;
}

void packer_note_wire(struct packer *packer, size_t size, int64_t ns)
{
    packer->wire_ns = packer->wire_ns * FADE + ns;
    packer->wire_bytes = packer->wire_bytes * FADE + size;
    packer->wire_ns_until_probe -= ns;
}

bool unpack(const char *packed, size_t packed_size, char *bytes, size_t size)
{
    return LZ4_decompress_safe(packed, bytes, packed_size, size) == (int)size;
}
