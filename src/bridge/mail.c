#include "bridge/mail.h"

#include "bridge/sentries.h"
#include "bridge/session.h"
#include "wire/shared_file.h"

static struct mailbox *mailbox;
static struct beacon *posted; // raised by the local peer
static struct beacon *delivered;
static uint64_t sent_count;
static uint64_t received_count;

bool mail_start(int file, bool peer_is_client)
{
    if (!(mailbox = shared_file_map(file, 0, sizeof *mailbox)))
        return false;
    posted = peer_is_client ? &mailbox->asked : &mailbox->answered;
    delivered = peer_is_client ? &mailbox->answered : &mailbox->asked;
    return sentry_add(posted, &sent_count);
}

bool mail_send(void)
{
    if (!mailbox || beacon_read(posted) <= sent_count)
        return false;
    sent_count = beacon_read(posted);
    struct parcel parcel = {PARCEL_MAIL, mailbox->code, smaller(mailbox->size, MAILBOX_CAPACITY)};
    do {
        parcel.span.size = smaller(parcel.token - parcel.span.start, PARCEL_PAYLOAD_BYTES);
        session_send(parcel, mailbox->bytes + parcel.span.start, parcel.span.size);
        parcel.span.start += parcel.span.size;
    } while (parcel.span.start < parcel.token);
    return true;
}

void mail_receive(const struct parcel *parcel, size_t payload_size)
{
    if (!session_expect(mailbox && parcel->token <= MAILBOX_CAPACITY &&
                            payload_size <= parcel->token &&
                            parcel->span.start <= parcel->token - payload_size,
                        "an NVML message"))
        return;
    memcpy(mailbox->bytes + parcel->span.start, parcel->payload, payload_size);
    if (parcel->span.start + payload_size < parcel->token)
        return;
    mailbox->code = parcel->number;
    mailbox->size = (uint32_t)parcel->token;
    beacon_raise(delivered, ++received_count);
}
