// Keeps the channels out of the driver. Only the suspension's thread calls these.
#pragma once
#include <stdbool.h>

void gate_close(void);
void gate_open(void);

// Whether no call is being served. Once true at a closed gate, it stays so.
bool gate_is_clear(void);

bool gate_has_waiters(void);

// Whether calls that only release things are put off rather than held.
void gate_postpone(bool postpones);
