// The loop that both gateways run. All of a gateway's state belongs to its thread.
#pragma once
#include "net/gateway/common/packet.h"
#include "net/link/link.h"

// Receiving never sends, and sending receives whenever it waits for room. So two gateways with
// much to say cannot wait for each other, and a sender looks its state up again after each wait.
struct side {
    int socket; // to the client or the worker; -1 while there is none
    // False if the packet has to wait for a bulk transfer; it is then offered again.
    bool (*receive)(const struct packet *packet, size_t payload_size);
    bool (*send)(void); // true if there was any news
    void (*read_socket)(void);
};

extern struct link *session_link;

// Returns why the session ended; an empty string if that was by one side's choice.
const char *session_run(struct link *link, struct side *side);

void session_finish(void);
__attribute__((format(printf, 1, 2))) void session_fail(const char *format, ...);
bool session_is_over(void);

// Ends the session unless the condition holds, and returns it.
static inline bool session_expect(bool condition, const char *what)
{
    if (!condition)
        session_fail("a message was malformed (%s)", what);
    return condition;
}

// Call it before each packet is composed. False if the session is over.
bool session_await_room(void);

// For room that was awaited: the payload is to be filled in, and its size then committed.
void *session_compose(struct packet header, size_t capacity);
void session_commit(size_t payload_size);

// All three steps.
void session_send(struct packet header, const void *payload, size_t size);

// Keeps the link going, without receiving. Long work calls it after so many bytes.
#define LONG_WORK_BYTES (4 * MIB)
void session_keep_alive(void);

// Sends what is queued and receives what has come, between two steps of long work.
void session_exchange(void);

// Something that no counter announces may happen, so the next sleep is to be a short one.
void session_look_again_soon(void);
