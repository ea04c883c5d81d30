#include "net/gateway/server_side/exposures.h"

#include "base/clock.h"
#include "net/gateway/common/channels.h"
#include "net/gateway/common/session.h"
#include "os/shared_file.h"
#include "protocol/call_traits.h"
#include "protocol/cuda_api.h"

#define PATIENCE_NS (5 * NS_PER_S)
#define PATIENCE_PER_BYTE_NS 2 // four times what pinning takes
#define UNANSWERED_LIMIT 1024  // so that neither ring fills

static void (*tell_worker)(enum control_kind kind, uint64_t number, int file);
static struct channel_end channel; // the gateway's own
static unsigned unanswered;
static int64_t patient_until;

void exposures_start(void (*tell)(enum control_kind kind, uint64_t number, int file))
{
    tell_worker = tell;
}

static bool never_waits(void)
{
    return true;
}

static bool open_channel(void)
{
    static const struct wait_policy wait = {.peer_gone = never_waits};
    int file = shared_file_create("culvert-channel", sizeof *channel.memory);
    bool is_open = channel_open(&channel, file, CHANNEL_ASKS, &wait);
    tell_worker(CONTROL_CHANNEL, GATEWAY_CHANNEL, file);
    return is_open;
}

static void ask_worker(struct exposure exposure)
{
    struct request_header header = {.call = CALL_cvExposeHost,
                                    .capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED};
    struct message message;
    message_init(&message);
    put_value(&message, &header, sizeof header);
    put_value(&message, &exposure, sizeof exposure);
    if ((channel.memory || open_channel()) && channel_send(&channel, &message))
        unanswered++;
    else
        session_fail("the server's gateway cannot reach its worker");
    message_release(&message);
}

void exposures_collect(void)
{
    for (struct message reply; unanswered && ring_has_bytes(&channel.in); unanswered--) {
        message_init(&reply);
        if (!channel_receive(&channel, &reply, sizeof(struct reply_header)))
            session_fail("its worker's answer was malformed");
        message_release(&reply);
    }
    channels_hold_calls(unanswered);
    if (unanswered)
        session_look_again_soon();
}

bool exposure_request(struct exposure exposure, uint64_t size)
{
    static bool has_asked;
    if (!has_asked && unanswered < UNANSWERED_LIMIT) {
        if (!unanswered)
            patient_until = clock_ns() + PATIENCE_NS + (int64_t)size * PATIENCE_PER_BYTE_NS;
        ask_worker(exposure);
        has_asked = true;
    }
    exposures_collect();
    if (!has_asked || (unanswered && clock_ns() < patient_until))
        return false;
    has_asked = false;
    return true;
}
