// Compute shares: tells the workers of each contested GPU whose turn it is.
#pragma once

void timeslice_step(void);

// Lets every worker run.
void timeslice_close(void);
