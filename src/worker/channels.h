// A thread for each channel, which serves its requests in order.
#pragma once
#include "protocol/channel.h"

void channels_start(void);

// False if the number or the file is unusable, or no thread can be started.
bool channel_add(uint64_t number, int file);
