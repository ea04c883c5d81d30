// The messages between two gateways. Each is a header and perhaps a payload. Their version is the
// protocol's, which the hello carries.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

#define PACKET_PAYLOAD_BYTES (512 * KIB) // the most that is cut from anything long
#define IMAGE_HASH_BYTES 32              // SHA-256

enum packet_kind {
    // Both ways.
    PACKET_CHANNEL_BYTES = 1, // the next of channel `number`'s ring
    PACKET_CHANNEL_CREDIT, // `argument` bytes of channel `number` have gone into its ring, in all
    PACKET_WRITE,          // the bytes of `span`
    PACKET_BULK,           // they come as the next bulk transfer
    PACKET_CHANGES,        // a list of them
    PACKET_MAIL,           // the NVML message with code `number` and `argument` bytes: its `span`

    // From client to server. Those that are named like a memory command pass it on.
    PACKET_HELLO,
    PACKET_CHANNEL, // there is a new channel `number`
    PACKET_MAP,
    PACKET_FLAG,
    PACKET_UNMAP,
    PACKET_EXPOSE,  // the region at `argument`, of which explicit copies have used `span`
    PACKET_WATCH,   // when the fence at `argument` reaches `number`, send `span` and say so
    PACKET_RELEASE, // when all bulk so far has landed, write `number` to that fence and say so
    // The hash of the `span.size` bytes that the file `argument` is to hold, and perhaps those too
    // if they are few. `number` is its image_kind.
    PACKET_IMAGE_OFFER,
    PACKET_FORGET_WEIGHTS,
    PACKET_IMAGE, // they come as the next bulk transfer

    // From server to client.
    PACKET_WELCOME,      // a welcome, and for CUDA then the status page
    PACKET_STATUS,       // the part of that page that changes
    PACKET_TAKEN,        // channel `number` has had `argument` deferred calls taken
    PACKET_FENCE,        // the fence at `argument` has reached `number`
    PACKET_IMAGE_ANSWER, // `number` has the image_answer bits for the file `argument`
    PACKET_ANSWER,       // the next bytes of the answer to an inquiry; none at its end

    PACKET_EXITING, // from client to server: if the connection breaks now, nobody will come back
};

struct packet {
    uint32_t kind;
    uint32_t number;
    uint64_t argument;
    struct span span;
    uint8_t payload[];
};

// The payload of PACKET_EXPOSE: the arguments of cvExposeHost, unless the alias is zero.
struct exposure {
    uint64_t alias;
    uint64_t address;
};

struct status_changes {
    int32_t poison;
    uint32_t poisoned_call;
    uint32_t faulted;
    uint32_t has_output;
    uint32_t waits_for_room;
    uint32_t channel_limit;
};

enum image_kind {
    IMAGE_MODULE,
    IMAGE_WEIGHTS,
};

enum image_answer {
    IMAGE_IS_WANTED = 1, // or would have been, if it came with its offer
    IMAGE_KIND_IS_NOT_KEPT = 2,
};
