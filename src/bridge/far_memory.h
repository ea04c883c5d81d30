// The far gateway's half of host memory: it makes the worker's copies, and watches the fences.
#pragma once
#include "bridge/parcel.h"

// For PARCEL_MAP. Returns the file for the worker, or -1 if there is no memory for it.
int far_memory_map(const struct parcel *parcel);

// For the other parcels about memory. False if the parcel has to wait.
bool far_memory_receive(const struct parcel *parcel, size_t payload_size);

// Sends what is due, and all changes if `reports_work`. True if there was anything.
bool far_memory_send(bool reports_work);
