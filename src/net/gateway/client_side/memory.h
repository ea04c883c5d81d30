// The client's gateway's half of host memory: it acts on the client's commands, and exposes what
// the bytes that it sends point to.
#pragma once
#include "net/gateway/common/packet.h"
#include "protocol/memory_commands.h"

void client_memory_start(struct remote_page *page);

// `file` is that of a COMMAND_MAP, and stays the caller's.
void client_memory_obey(const struct memory_command *command, int file);

// Sends what is due, and all changes if `starts_work`. True if there was anything.
bool client_memory_send(bool starts_work);

// Passes on the fences whose downloads have landed. True if nothing is still on its way.
bool client_memory_catch_up(void);

// For transfers and fences. False if the packet has to wait.
bool client_memory_receive(const struct packet *packet, size_t payload_size);
