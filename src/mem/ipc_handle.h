#pragma once
#include <stdbool.h>

#include "culvert/mem.h"

// Sets the library up, and checks that there is a driver.
enum culvert_mem_status ipc_require_driver(void);

// Handles come from other processes, so nothing in one is taken on trust.
enum culvert_mem_status ipc_handle_check(const struct culvert_mem_ipc_handle *handle);

bool ipc_handle_is_own(const struct culvert_mem_ipc_handle *handle);

// Whether the memory of this process's own handle is still there.
enum culvert_mem_status ipc_handle_check_own(const struct culvert_mem_ipc_handle *handle);

enum culvert_mem_status ipc_handle_fail_stale(const struct culvert_mem_ipc_handle *handle);
