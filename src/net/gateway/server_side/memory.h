// The server's gateway's half of host memory: it makes the worker's copies, and watches the fences.
#pragma once
#include "net/gateway/common/packet.h"
#include "protocol/control.h"

// `tell_worker` closes the file.
void server_memory_start(void (*tell_worker)(enum control_kind kind, uint64_t number, int file));

// For the packets about memory. False if the packet has to wait.
bool server_memory_receive(const struct packet *packet, size_t payload_size);

// Sends what is due, and all changes if `reports_work`. True if there was anything.
bool server_memory_send(bool reports_work);
