#include "gateway/visitor.h"

#include "access/tls.h"
#include "base/log.h"

bool visitor_open(struct visitor *visitor, int socket, const struct preface *preface)
{
    bool tls = preface->flags & PREFACE_TLS;
    socket_make_prompt(socket);
    *visitor = (struct visitor){.preface = *preface,
                                .peer = peer_of(socket),
                                .deadline = clock_ns() + greeting_timeout_ns(),
                                .is_shaking_hands = tls};
    visitor->conduit = tls ? conduit_tls(socket) : conduit_plain(socket);
    return visitor->conduit;
}

static enum hearing end(struct visitor *visitor)
{
    visitor->conduit->close(visitor->conduit);
    visitor->conduit = NULL;
    return HEARING_ENDED;
}

static enum hearing has_left(struct visitor *visitor)
{
    log_info("%s left before it had identified itself", visitor->peer.text);
    return end(visitor);
}

static enum hearing wait_more(struct visitor *visitor)
{
    if (clock_ns() < visitor->deadline)
        return HEARING_WAITS;
    visitor_refuse(visitor, OUTCOME_TRY_AGAIN, "it fell silent before it had identified itself",
                   "the client did not identify itself in time; try again");
    return HEARING_ENDED;
}

static enum hearing shake_hands(struct visitor *visitor)
{
    const char *reason;
    switch (tls_handshake(visitor->conduit, &reason)) {
    case HANDSHAKE_DONE:
        visitor->is_shaking_hands = false;
        return HEARING_DONE;
    case HANDSHAKE_WAITS:
        return wait_more(visitor);
    case HANDSHAKE_WRONG_KEY:
        log_warn("%s left: the fingerprint in its token is not that of this server's key",
                 visitor->peer.text);
        return end(visitor);
    case HANDSHAKE_FAILED:
        log_warn("refused %s: TLS failed: %s", visitor->peer.text, reason);
        return end(visitor);
    default:
        return has_left(visitor);
    }
}

enum hearing visitor_hear(struct visitor *visitor)
{
    enum hearing hearing = visitor->is_shaking_hands ? shake_hands(visitor) : HEARING_DONE;
    if (hearing != HEARING_DONE)
        return hearing;
    size_t size = introduction_size(&visitor->preface);
    while (visitor->heard < size) {
        ssize_t got = visitor->conduit->read(
            visitor->conduit, (char *)&visitor->said + visitor->heard, size - visitor->heard);
        if (got <= 0)
            return got < 0 ? has_left(visitor) : wait_more(visitor);
        visitor->heard += (size_t)got;
    }
    return HEARING_DONE;
}

// A verdict fits in a new socket's buffer.
static bool tell(struct visitor *visitor, const struct verdict *verdict)
{
    return visitor->conduit->write(visitor->conduit, verdict, sizeof *verdict) == sizeof *verdict;
}

void visitor_refuse(struct visitor *visitor, enum outcome outcome, const char *cause,
                    const char *refusal)
{
    log_warn("refused %s: %s", visitor->peer.text, cause);
    struct verdict verdict = verdict_refusing(outcome, refusal);
    if (!visitor->is_shaking_hands)
        tell(visitor, &verdict);
    end(visitor);
}

struct conduit *visitor_admit(struct visitor *visitor, struct verdict verdict)
{
    verdict.preamble = STREAM_PREAMBLE;
    verdict.outcome = OUTCOME_ADMITTED;
    if (!tell(visitor, &verdict))
        has_left(visitor);
    return visitor->conduit;
}
