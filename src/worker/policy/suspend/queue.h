// How workers agree on room without a manager: by locks on the driver's file, which all workers of
// the machine have in common.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// Returns the path by which the driver's file can be opened, or null.
const char *queue_open(const char *driver_path);

// True once no other worker is taking room. It stays so until queue_leave.
bool queue_try_enter(void);
void queue_leave(void);

// The one that has entered shows its server's other workers on which GPUs it lacks room.
void queue_show_lack(unsigned device, bool lacks);
bool queue_another_lacks(unsigned device);
