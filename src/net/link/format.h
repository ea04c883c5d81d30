// What a link sends. Numbers are little-endian.
//
// On every connection, each end first sends a greeting, and sends no more until it has the other's.
// It then resumes from the position in that greeting.
//
// Subflow 0 goes on with frames. A message's bytes follow its frame, padded to a multiple of 8. A
// position there counts the bytes of messages with their frames and padding; other frames are
// neither counted nor resent. All acknowledgements travel here, where the receiver always reads.
//
// Bulk transfers are cut into pieces of PIECE_BYTES, an empty transfer into one empty piece. The
// pieces of all transfers in one direction are dealt to the bulk subflows in turn, so both ends
// know which is next on each. A position there counts the subflow's pieces. A piece is a label,
// then its bytes, or one LZ4 block that holds them.
#pragma once
#include "net/link/link.h"

#define LINK_MAGIC 0x6b6e6c63 // "clnk"
#define LINK_VERSION 1
#define PIECE_BYTES (256 * KIB)

// A sender has room while less than this is unconsumed. A receiver tolerates the slack beyond it.
#define ROOM_BYTES (16 * MIB)
#define SLACK_BYTES (4 * MIB)

struct greeting {
    uint32_t magic;
    uint16_t version; // these two fields stay in place in every version
    uint16_t bulk_subflows;
    int64_t grace_ns;
    uint64_t generation; // counts the sender's connections on this subflow, from 1
    uint64_t position;   // how much the sender has received on this subflow
};

enum frame_kind {
    FRAME_MESSAGE = 1, // detail: its size; value: the position up to which the sender has consumed
    FRAME_CONSUMED,    // value: the same. It is also the ping
    FRAME_LANDED,      // value: the number up to which the sender has received all bulk transfers
    FRAME_DIAL,        // detail: a subflow that the far end needs; value: the generation it gave up
    FRAME_GOODBYE,     // follows the last message, and is answered in kind
    FRAME_ABORT,       // the sender's link has failed
};

struct frame {
    uint32_t kind;
    uint32_t detail;
    uint64_t value;
};

struct label {
    uint64_t piece; // counted from 0 over all transfers
    uint64_t transfer_size;
    uint64_t packed_size; // of the LZ4 block, or 0 if the bytes follow as they are
};

static inline size_t message_span(size_t size)
{
    return sizeof(struct frame) + round_up(size, 8);
}
