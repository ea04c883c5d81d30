#pragma once
#include <sys/types.h>

#define PROCESS_NAME_BYTES 16

// The name of its command, which a process can set to any bytes. Empty if it cannot be read.
void process_name(pid_t pid, char name[PROCESS_NAME_BYTES]);
