// Brings the client back to the GPU, and gets its claims their room. For the suspension's thread.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// Does what can be done now. Returns how long to rest before the next step, or NEVER once the
// client is wholly on the GPU and has no claim.
int64_t return_step(const char *driver_file);

// For when nothing is wanted any more.
void return_end(void);

// When it last came back, by clock_ns.
extern int64_t returned_at;
