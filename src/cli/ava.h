// `culvert run --config`: the server and the limit that an AvA guest.conf stands for.
#pragma once
#include "cli/common/target.h"

// Fills in the target's server and `memory`, unless options have. A flaw in the file is a usage
// error; other failures are logged.
bool ava_apply(const struct command *command, const char *path, struct target *target,
               const char **memory);
