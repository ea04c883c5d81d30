// What a client tells its gateway about host memory and files, when the worker is remote.
//
// Host memory then has a copy on each side. It starts *copy-only*: explicit copies move its bytes,
// and the worker has it at an alias, so a kernel that finds the program's address faults. Once a
// kernel could know that address the memory is exposed and becomes *coherent*: the worker has it
// there too, and the gateways exchange all changes.
//
// A *fence* is a word of host memory that ties a transfer to a place in a stream: the GPU writes it
// to say that it got there, or waits there until the server's gateway writes it.
#pragma once
#include "os/ring.h"
#include "protocol/control.h"

#define COMMAND_RING_BYTES (256 * KIB)

// Spans are of the program's addresses. A command takes effect before any request that follows it.
enum command_kind {
    COMMAND_MAP = 1,      // the file `argument` holds the pages `span`, from its page `value` on
    COMMAND_UNMAP,        // `span` is host memory no more
    COMMAND_COPY_ONLY,    // `span` is registered at the alias `argument`; with zero, no longer
    COMMAND_EXPOSE,       // the memory around `span`. `value` is 1 unless only calls look at it
    COMMAND_FLAG,         // a stream writes the word `span`, or waits for it
    COMMAND_UPLOAD,       // send `span` now, and then write the fence if there is one
    COMMAND_LATE_UPLOAD,  // the same, but when the GPU has written one less than the fence's value
    COMMAND_EARLY_UPLOAD, // `span` is about to be sent, and may change until the fence is reached
    COMMAND_RECHECK,      // send what has changed in those spans
    COMMAND_DOWNLOAD,     // fetch `span`, which may be empty, when the GPU has written the fence
    COMMAND_IMAGE, // `span` of the file `argument` is a module image, which the worker expects at 0
    COMMAND_WEIGHTS, // the same for a part of an upload
    COMMAND_FORGET_WEIGHTS,
};

// The client's copy of the word gets `value` when all that the fence stands for has happened.
struct memory_command {
    uint32_t kind;
    uint32_t value;
    uint64_t argument; // a file's id, or an address
    struct span span;
};

enum hashing {
    HASHING_UNDECIDED, // until LINK_SAMPLE_BYTES have crossed
    HASHING_PAYS,
    HASHING_DOES_NOT_PAY, // the link is quicker, or the server keeps no weights
};

#define LINK_SAMPLE_BYTES (4 * MIB)

// The client's gateway sends this in place of the status page. Its size tells the two apart.
struct remote_page {
    struct status status;
    char loss[1024]; // why the session ended, written before the heartbeat stops; or empty
    _Atomic uint64_t image_bytes_offered;
    _Atomic uint64_t image_bytes_sent;
    _Atomic uint64_t weight_bytes_offered;
    _Atomic uint64_t weight_bytes_sent;
    _Atomic uint32_t hashing;
    _Atomic uint64_t early_bytes_retired; // of early uploads whose turn has come
    _Atomic uint64_t commands_obeyed;     // a position in their ring
    _Atomic uint32_t has_coherent_memory; // that running work may look at; set for good
    _Atomic uint32_t exit_is_announced;   // CONTROL_EXITING has been passed on
    struct ring_counters command_counters;
    uint8_t commands[COMMAND_RING_BYTES];
};

// Any upload that the gateway has yet to read may hold an address.
static inline bool remote_may_have_coherent_memory(const struct remote_page *page)
{
    return page->commands_obeyed != counter_read(&page->command_counters.written) ||
           page->has_coherent_memory;
}
