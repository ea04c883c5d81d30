// Turns the process ids that NVML reports into those that the client knows.
#pragma once
#include <stdbool.h>

void pids_open(int client_socket);

// A worker stands for its client. False if the process is outside the client's pid namespace.
bool pid_for_client(unsigned *pid);
