#include "net/gateway/common/mail.h"

#include "net/gateway/common/session.h"
#include "os/futex_fd.h"
#include "os/shared_file.h"

static struct mailbox *mailbox;
static struct futex_counter *posted; // raised by the local peer
static struct futex_counter *delivered;
static uint64_t sent_count;
static uint64_t received_count;

bool mail_start(int file, bool peer_is_client)
{
    if (!(mailbox = shared_file_map(file, 0, sizeof *mailbox)))
        return false;
    posted = peer_is_client ? &mailbox->asked : &mailbox->answered;
    delivered = peer_is_client ? &mailbox->answered : &mailbox->asked;
    return futex_watch_start(posted, &sent_count, 0);
}

bool mail_send(void)
{
    if (!mailbox || counter_read(posted) <= sent_count)
        return false;
    sent_count = counter_read(posted);
    struct packet packet = {PACKET_MAIL, mailbox->code, min_u64(mailbox->size, MAILBOX_CAPACITY)};
    do {
        packet.span.size = min_u64(packet.argument - packet.span.start, PACKET_PAYLOAD_BYTES);
        session_send(packet, mailbox->bytes + packet.span.start, packet.span.size);
        packet.span.start += packet.span.size;
    } while (packet.span.start < packet.argument);
    return true;
}

void mail_receive(const struct packet *packet, size_t payload_size)
{
    if (!session_expect(mailbox && packet->argument <= MAILBOX_CAPACITY &&
                            payload_size <= packet->argument &&
                            packet->span.start <= packet->argument - payload_size,
                        "an NVML message"))
        return;
    memcpy(mailbox->bytes + packet->span.start, packet->payload, payload_size);
    if (packet->span.start + payload_size < packet->argument)
        return;
    mailbox->code = packet->number;
    mailbox->size = (uint32_t)packet->argument;
    counter_raise(delivered, ++received_count);
}
