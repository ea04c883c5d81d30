// With `serve --cgroup`, each tenant's processes get a cgroup below that one, so that the kernel
// enforces their limits and divides the cores evenly. Without it these do nothing.
#pragma once
#include <stdint.h>
#include <sys/types.h>

#include "base/log.h"

// Any one tenant's workers may come to hold all of the swap, besides its own memory.
bool cgroups_open(const char *folder, uint64_t swap, struct problem *problem);

// Zero is no limit.
void cgroups_limit(const char *tenant, uint64_t memory, uint64_t threads);

void cgroups_enter(const char *tenant, pid_t process);
