// Module images and parts of weights cross by their hash, and their bytes only if the server lacks
// them. While it lacks the small modules, they cross at once, which saves a round trip for each.
#pragma once
#include "net/gateway/common/packet.h"
#include "protocol/image_size.h"
#include "protocol/memory_commands.h"

// The client's side. `file` stays the caller's. The bytes are counted in the page.
void images_offer(const struct memory_command *command, int file, struct remote_page *page);
void images_receive_answer(const struct packet *packet);
bool images_send_wanted(struct remote_page *page);

// The server's side. A whole image goes to `hand_over`, which closes the file; -1 if it is lost.
void images_start(void (*hand_over)(uint64_t id, int file));
bool images_receive(const struct packet *packet, size_t payload_size); // false if it has to wait
bool images_answer_and_collect(void);
