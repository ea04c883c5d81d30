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

// A bit for each GPU on which a restore takes memory.
uint32_t room_devices(void);

// What a restore needs on the GPU, and what is free there. Call nvml_stop before the restore.
bool room_read(unsigned device, uint64_t *needed, uint64_t *available);

// For a worker that is not suspended, but has no context there. Call nvml_stop afterwards.
bool room_read_free(const char *driver_file, unsigned device, uint64_t *available);

// Tells the manager of a GPU that has too little.
void room_name_crowded(unsigned device, uint64_t needed);
