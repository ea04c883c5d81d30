// What a worker holds on each GPU, and whether there is room for it again. The driver answers
// nothing during a suspension and the manager may be gone, so the worker asks NVML itself.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// Before a checkpoint: the most that it can hold on all GPUs. `in_use` has a bit for each device on
// which it has a context. False if NVML cannot be asked.
bool room_measure(const char *driver_file, uint32_t in_use, uint64_t *bytes);

// After the checkpoint: how much it has given up.
uint64_t room_settle(void);

// True if each GPU has room. Then no other worker is told so until room_claimed. Else the account
// names a GPU that has too little.
bool room_claim(void);
void room_claimed(void);
