// The worker's side of the status page.
#pragma once
#include <stdbool.h>

#include "protocol/control.h"
#include "protocol/cuda_api.h"

extern struct status *status;

// Returns the page's file, or -1. Call it on the main thread, with the driver loaded.
int status_create(void);

// Publishes what a failed call means for later ones.
void status_note_failure(unsigned call, CUresult result, bool deferred);
