// The near gateway's half of host memory: it acts on the client's commands, and exposes what the
// bytes that it sends point to.
#pragma once
#include "bridge/parcel.h"
#include "wire/memory_commands.h"

void near_memory_start(struct remote_page *page);

// `file` is that of a COMMAND_MAP, and stays the caller's.
void near_memory_obey(const struct memory_command *command, int file);

// Sends what is due, and all changes if `starts_work`. True if there was anything.
bool near_memory_send(bool starts_work);

// Passes on the fences whose downloads have landed. True if nothing is still on its way.
bool near_memory_catch_up(void);

// For transfers and fences. False if the parcel has to wait.
bool near_memory_receive(const struct parcel *parcel, size_t payload_size);
