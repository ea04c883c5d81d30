// Files that let other processes map parts of the arena. The offset in the arena names each.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Moves the memory into its file. No work may be using it.
bool ipc_publish(void *memory, size_t size, uint64_t offset);

void ipc_withdraw(uint64_t offset);
