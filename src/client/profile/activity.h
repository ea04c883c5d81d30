// Fetches the worker's records of the GPU's work. One thread at a time may call these.
#pragma once
#include <stdbool.h>

#include "protocol/activity.h"

// False, after one line in the log, if the server cannot record.
bool activity_switch(bool is_on);

// Passes each record that is ready to `take`, and returns how many were lost. Times are those of
// clock_ns(), and a kernel's name lasts for good.
size_t activity_fetch(bool is_forced, void (*take)(const union activity *record));
