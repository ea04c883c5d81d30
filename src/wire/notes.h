// What a client tells its near gateway about host memory and files, when the worker is remote.
//
// Host memory then has a copy on each side. It starts *hidden*, and only explicit copies move its
// bytes. Once a kernel could know its address it is *exposed*, and the gateways exchange all
// changes. A *fence* is a word of host memory that ties a transfer to a place in a stream: the GPU
// writes it to say that it got there, or waits there until the far gateway writes it.
#pragma once
#include "wire/control.h"
#include "wire/ring.h"

#define NOTE_RING_BYTES (256 * KIB)
#define POLLED_REGION_BYTES MIB // exposed memory up to this size is exchanged all the time

// Spans are of the worker's addresses. A note takes effect before any request that is sent after
// it.
enum note_kind {
    NOTE_MAP = 1,     // `span` of the file `token` is host memory, which the worker will map
    NOTE_PLACE,       // the worker mapped the file `token` at `span.start`, or failed to if zero
    NOTE_UNMAP,       // `span` is host memory no more
    NOTE_EXPOSE,      // the memory around `span`
    NOTE_SEAL,        // the memory around `span` is culvert's own, and is never to be exposed
    NOTE_UPLOAD,      // send `span` now, and then write the fence if there is one
    NOTE_LATE_UPLOAD, // the same, but when the GPU has written one less than the fence's value
    NOTE_DOWNLOAD,    // fetch `span`, which may be empty, when the GPU has written the fence
    NOTE_IMAGE,       // `span` of the file `token` is a module image, which the worker expects at 0
};

// The client's copy of the word gets `value` when all that the fence stands for has happened.
struct note {
    uint32_t kind;
    uint32_t value;
    uint64_t token; // a file's token, or a fence's address
    struct span span;
};

// A near gateway sends this in place of the status page. Its size tells the two apart.
struct remote_page {
    struct status status;
    char loss[1024]; // why the session ended, written before the heartbeat stops; or empty
    _Atomic uint64_t image_bytes_offered;
    _Atomic uint64_t image_bytes_sent;
    _Atomic uint32_t exit_is_announced; // CONTROL_EXITING has been passed on
    struct ring_counters note_counters;
    uint8_t notes[NOTE_RING_BYTES];
};
