// A session between two gateways. It carries messages in order, and bulk transfers beside them,
// and delivers each exactly once however often its connections break. It knows nothing of CUDA.
//
// Subflow 0 carries the messages and belongs to the owner's thread, which makes every call here but
// link_adopt(). Each other subflow is a connection with a thread of its own, and carries bulk.
#pragma once
#include <poll.h>

#include "base/numbers.h"
#include "net/link/transport.h"

#define LINK_MESSAGE_LIMIT MIB
#define LINK_SUBFLOW_LIMIT 17
#define LINK_PROBLEM_BYTES 400

struct link;

struct link_options {
    int64_t grace_ns;       // how long an outage may last; the shorter of the two ends' counts
    unsigned bulk_subflows; // from 1 to LINK_SUBFLOW_LIMIT - 1; the smaller of the two ends' counts
    // Only the near end has this. It connects a subflow to the same session again, or for the first
    // time, and may block for some seconds. On failure it fills `problem`, and sets `final` if
    // trying again is useless. Several threads may be in it at once.
    struct transport *(*dial)(unsigned subflow, char problem[LINK_PROBLEM_BYTES], bool *final);
};

// `first` is subflow 0, and becomes the link's. This does not wait. NULL if memory ran out.
struct link *link_start(struct transport *first, const struct link_options *options);

// For the far end, on any thread: an authenticated connection that replaces the subflow's last one.
// It becomes the link's. No call may overlap link_close().
void link_adopt(struct link *link, unsigned subflow, struct transport *transport);

// Tries for up to a second to deliver what was composed and a goodbye, then frees the link. Its
// threads have ended by then, so it also waits for any dial() that is under way.
void link_close(struct link *link);

// The peer may vanish without a goodbye, so from now on an outage of a few seconds ends the link.
void link_expect_end(struct link *link);

// NULL while the link lives. Else why it ended, as a clause such as "the connection was lost for 60
// seconds"; messages that came before the end can still be read.
const char *link_failure(const struct link *link);
bool link_peer_said_goodbye(const struct link *link);

// Sends what was composed and takes in what has come. If there was no news, it waits up to
// `longest_ns` for some or for one of `others`, whose revents it always sets. News is a message,
// room, a finished bulk transfer or the link's end. It also keeps the session's timers, so the
// owner calls it at least every few seconds. With no time to wait it costs about one system call.
void link_advance(struct link *link, struct pollfd *others, size_t count, int64_t longest_ns);

// Messages are kept until the peer has consumed them. While too many are, there is no room, and
// the owner must compose none.
bool link_has_room(const struct link *link);

// Returns 8-byte aligned space for up to `capacity` bytes; never NULL, even after the link's end.
// link_commit() then queues the first `size` of them as a message, or nothing if that is zero.
void *link_compose(struct link *link, size_t capacity);
void link_commit(struct link *link, size_t size);

// The oldest message that was not consumed, 8-byte aligned, or NULL. It stays in place until
// link_consume(), even over link_advance().
const void *link_peek(struct link *link, size_t *size);
void link_consume(struct link *link);

// Bulk transfers are numbered from 1 in each direction, and the owners pair them up: the sender
// announces each in a message, and the receiver then expects it with the same size. Neither waits.
// Bytes are read and written in place, at any time until the transfer is finished, and not before
// it is expected. Two unfinished transfers may land in any order.
uint64_t link_send_bulk(struct link *link, const void *bytes, size_t size);
uint64_t link_expect_bulk(struct link *link, void *bytes, size_t size);

// The number up to which all have finished: acknowledged by the peer, or landed here.
uint64_t link_bulk_sent(struct link *link);
uint64_t link_bulk_received(struct link *link);
bool link_carries_bulk(const struct link *link); // unfinished, in either direction

// How many connections to use for bulk: CULVERT_STRANDS, or else by the cores.
unsigned bulk_subflows(void);
