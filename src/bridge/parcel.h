// The messages between two gateways. Each is a header and perhaps a payload. Their version is the
// protocol's, which the hello carries.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"

#define PARCEL_PAYLOAD_BYTES (512 * KIB) // the most that is cut from anything long
#define IMAGE_HASH_BYTES 32              // SHA-256

enum parcel_kind {
    // Both ways.
    PARCEL_CHANNEL_BYTES = 1, // the next of channel `number`'s ring
    PARCEL_CHANNEL_CREDIT,    // `token` bytes of channel `number` have gone into its ring, in all
    PARCEL_WRITE,             // the bytes of `span`
    PARCEL_BULK,              // they come as the next bulk transfer
    PARCEL_CHANGES,           // a list of them
    PARCEL_MAIL,              // the NVML message with code `number` and `token` bytes: its `span`

    // From near to far. Those that are named like a memory command pass it on.
    PARCEL_HELLO,
    PARCEL_CHANNEL, // there is a new channel `number`
    PARCEL_MAP,
    PARCEL_FLAG,
    PARCEL_UNMAP,
    PARCEL_EXPOSE,      // the region at `token`, of which explicit copies have used `span`
    PARCEL_WATCH,       // when the fence at `token` reaches `number`, send `span` and say so
    PARCEL_RELEASE,     // when all bulk so far has landed, write `number` to that fence and say so
    PARCEL_IMAGE_OFFER, // the hash of the `span.size` bytes that the file `token` is to hold
    PARCEL_IMAGE,       // they come as the next bulk transfer

    // From far to near.
    PARCEL_WELCOME,      // a welcome, and for CUDA then the status page
    PARCEL_STATUS,       // the part of that page that changes
    PARCEL_TAKEN,        // channel `number` has had `token` deferred calls taken
    PARCEL_FENCE,        // the fence at `token` has reached `number`
    PARCEL_IMAGE_ANSWER, // `number` is 1 if the file `token` is wanted
    PARCEL_ANSWER,       // the next bytes of the answer to an inquiry; none at its end

    PARCEL_EXITING, // from near to far: if the connection breaks now, nobody will come back
};

struct parcel {
    uint32_t kind;
    uint32_t number;
    uint64_t token;
    struct span span;
    uint8_t payload[];
};

// The payload of PARCEL_EXPOSE: the arguments of cvExposeHost, unless the alias is zero.
struct exposure {
    uint64_t alias;
    uint64_t address;
};

struct status_changes {
    int32_t poison;
    uint32_t poisoned_call;
    uint32_t faulted;
    uint32_t has_output;
};
