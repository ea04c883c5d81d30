// Turns the process ids that NVML reports into those that the client knows.
#pragma once
#include <stdbool.h>

// Before the worker is confined, and once it has its client.
void pids_prepare(void);
void pids_open(void);

// A worker stands for its client. False if the process is outside the client's pid namespace.
bool pid_for_client(unsigned *pid);
