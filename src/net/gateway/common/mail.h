// Copies NVML's calls and answers between the mailboxes on the two sides.
#pragma once
#include "net/gateway/common/packet.h"
#include "nvml/mailbox.h"

// False if the file is unusable or no thread can be started.
bool mail_start(int file, bool peer_is_client);

// True if there was a message.
bool mail_send(void);
void mail_receive(const struct packet *packet, size_t payload_size);
