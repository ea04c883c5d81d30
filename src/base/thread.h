#pragma once
#include <stdbool.h>

// Starts a detached thread that takes none of the program's signals. `name` has up to 15 bytes.
bool thread_start(const char *name, void *(*run)(void *argument), void *argument);
