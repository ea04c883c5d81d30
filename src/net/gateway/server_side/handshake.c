#include "net/gateway/server_side/handshake.h"

#include "base/log.h"
#include "net/auth/tls.h"

bool handshake_open(struct handshake *handshake, int socket, const struct preface *preface)
{
    bool tls = preface->flags & PREFACE_TLS;
    socket_make_prompt(socket);
    *handshake = (struct handshake){.preface = *preface,
                                    .peer = peer_of(socket),
                                    .deadline = clock_ns() + greeting_timeout_ns(),
                                    .is_shaking_hands = tls};
    handshake->transport = tls ? transport_tls(socket) : transport_plain(socket);
    return handshake->transport;
}

static enum hearing end(struct handshake *handshake)
{
    handshake->transport->close(handshake->transport);
    handshake->transport = NULL;
    return HEARING_ENDED;
}

static enum hearing has_left(struct handshake *handshake)
{
    log_info("%s left before it had identified itself", handshake->peer.text);
    return end(handshake);
}

static enum hearing wait_more(struct handshake *handshake)
{
    if (clock_ns() < handshake->deadline)
        return HEARING_WAITS;
    handshake_refuse(handshake, OUTCOME_TRY_AGAIN, "it fell silent before it had identified itself",
                     "the client did not identify itself in time; try again");
    return HEARING_ENDED;
}

static enum hearing shake_hands(struct handshake *handshake)
{
    const char *reason;
    switch (tls_handshake(handshake->transport, &reason)) {
    case HANDSHAKE_DONE:
        handshake->is_shaking_hands = false;
        return HEARING_DONE;
    case HANDSHAKE_WAITS:
        return wait_more(handshake);
    case HANDSHAKE_WRONG_KEY:
        log_warn("%s left: the fingerprint in its token is not that of this server's key",
                 handshake->peer.text);
        return end(handshake);
    case HANDSHAKE_FAILED:
        log_warn("refused %s: TLS failed: %s", handshake->peer.text, reason);
        return end(handshake);
    default:
        return has_left(handshake);
    }
}

enum hearing handshake_hear(struct handshake *handshake)
{
    enum hearing hearing = handshake->is_shaking_hands ? shake_hands(handshake) : HEARING_DONE;
    if (hearing != HEARING_DONE)
        return hearing;
    size_t size = introduction_size(&handshake->preface);
    while (handshake->heard < size) {
        ssize_t got = handshake->transport->read(handshake->transport,
                                                 (char *)&handshake->said + handshake->heard,
                                                 size - handshake->heard);
        if (got <= 0)
            return got < 0 ? has_left(handshake) : wait_more(handshake);
        handshake->heard += (size_t)got;
    }
    return HEARING_DONE;
}

// A verdict fits in a new socket's buffer.
static bool tell(struct handshake *handshake, const struct verdict *verdict)
{
    return handshake->transport->write(handshake->transport, verdict, sizeof *verdict) ==
           sizeof *verdict;
}

void handshake_refuse(struct handshake *handshake, enum outcome outcome, const char *cause,
                      const char *refusal)
{
    log_warn("refused %s: %s", handshake->peer.text, cause);
    struct verdict verdict = verdict_refusing(outcome, refusal);
    if (!handshake->is_shaking_hands)
        tell(handshake, &verdict);
    end(handshake);
}

struct transport *handshake_admit(struct handshake *handshake, struct verdict verdict)
{
    verdict.preamble = STREAM_PREAMBLE;
    verdict.outcome = OUTCOME_ADMITTED;
    if (!tell(handshake, &verdict))
        has_left(handshake);
    return handshake->transport;
}
