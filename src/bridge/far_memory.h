// The far gateway's half of host memory: it makes the worker's copies, and watches the fences.
#pragma once
#include "bridge/parcel.h"
#include "wire/control.h"

// `tell_worker` closes the file.
void far_memory_start(void (*tell_worker)(enum control_kind kind, uint64_t number, int file));

// For the parcels about memory. False if the parcel has to wait.
bool far_memory_receive(const struct parcel *parcel, size_t payload_size);

// Sends what is due, and all changes if `reports_work`. True if there was anything.
bool far_memory_send(bool reports_work);
