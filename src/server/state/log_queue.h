// The manager's output. A thread writes it, so a reader that lags holds up nobody; lines that do
// not fit in the queue are dropped and counted. So are warnings that keep coming.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// From now on log_line goes through the queue.
void log_queue_open(void);

// Says how many lines were left out, when that is due.
void log_queue_step(void);

// Waits a moment for what is queued.
void log_queue_close(void);

// For standard output.
__attribute__((format(printf, 1, 2))) void announce(const char *format, ...);
