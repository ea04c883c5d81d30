// The HTTP port for Prometheus and for probes. Nothing here waits for a reader.
#pragma once
#include "server/state/listener.h"

// Reads HOST:PORT. Returns NULL, or what is wrong and how to mend it.
const char *metrics_parse(const char *text, struct address *address);

// Listens, and logs any failure. Without this call, the rest does nothing.
bool metrics_open(const struct address *address);
void metrics_announce(void); // prints where
void metrics_close(void);
void metrics_step(void);
