// A thread for each channel, which serves its requests in order.
#pragma once
#include "wire/channel.h"

// How this process waits for the client.
extern struct patience channel_patience;

void channels_start(void);

// False if the number or the file is unusable, or no thread can be started.
bool channel_add(uint64_t number, int file);
