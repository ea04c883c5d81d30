// The HTTP port for Prometheus and for probes. Nothing here waits for a reader.
#pragma once
#include "manager/listener.h"
#include "manager/watch.h"

#define METRICS_SEATS 32
#define METRICS_WATCHES                                                                            \
    (3 * METRICS_SEATS) // each can wait to read and to write, and some are ending

// Reads HOST:PORT. Returns NULL, or what is wrong and how to mend it.
const char *metrics_parse(const char *text, struct address *address);

// Listens, and logs any failure. Without this call, the rest does nothing.
bool metrics_open(const struct address *address);
void metrics_announce(void); // prints where
void metrics_close(void);

void metrics_watch(struct watch *watch);
void metrics_serve(const struct watch *watch);
