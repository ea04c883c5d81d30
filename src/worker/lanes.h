// A thread for each lane, which serves its requests in order.
#pragma once
#include "wire/lane.h"

// How this process waits for the client.
extern struct patience lane_patience;

void lanes_start(void);

// False if the number or the file is unusable, or no thread can be started.
bool lane_add(uint64_t number, int file);
