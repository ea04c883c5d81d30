// Subflow 0: reads and writes its frames, on the owner's thread.
#pragma once
#include "net/link/backlog.h"
#include "net/link/bulk.h"

// What belongs to one connection.
struct message_flow_connection {
    bool readable;     // the last read did not come up empty
    bool blocked;      // the last write did
    bool unwritable;   // it has failed, but may still hold the peer's last frames
    bool deaf;         // nothing that follows counts
    size_t unfinished; // bytes of a frame, in the inbox's space

    // Notices are the frames that are not messages. They go out between runs of whole messages.
    uint64_t written, run_end;
    struct frame notices[LINK_SUBFLOW_LIMIT + 2];
    size_t notice_bytes, notice_bytes_written;

    // What the peer has been told.
    uint64_t consumed, landed, requests[LINK_SUBFLOW_LIMIT - 1];
    bool farewell;
};

struct message_flow {
    struct link_state *link_state;
    struct bulk *bulk;
    struct line line;
    struct message_flow_connection connection;
    struct backlog outbox, inbox;
    uint64_t consumed_in_last_message;
    int64_t heard_at, spoke_at;
    enum frame_kind farewell; // to send, or 0
    bool agreed;              // on the options
    bool must_ping;
    bool news; // a message or room; the owner clears it
    bool peer_said_goodbye, peer_has_left;
};

// Switches to the connection that was offered to the line, if any.
void message_flow_take_offer(struct message_flow *message_flow);

// Neither waits, and the connection may be gone after a read.
void message_flow_write(struct message_flow *message_flow);
void message_flow_read(struct message_flow *message_flow);

// Queues the message that was composed in the outbox's space, after room for its frame.
void message_flow_commit(struct message_flow *message_flow, size_t size);

bool message_flow_has_room(const struct message_flow *message_flow);
struct pollfd message_flow_watch(const struct message_flow *message_flow);
