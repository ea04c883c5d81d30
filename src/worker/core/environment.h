#pragma once
#include "protocol/greeting.h"

// Sets the client's CUDA variables in this process, before the driver reads them.
void environment_adopt(const struct hello *hello);
