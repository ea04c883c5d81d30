// Compute shares: tells the workers of each contested GPU whose turn it is.
#pragma once
#include "manager/watch.h"

void turns_watch(struct watch *watch);

// Call it after whatever admits or ends clients.
void turns_serve(const struct watch *watch);

// Lets every worker run.
void turns_close(void);
