// The pipe by which any worker has the manager's loop turn. It outlasts the manager.
#pragma once

// Call it once the run folder is open. Logs any failure.
void doorbell_open(void);

// The workers' end, or -1.
int doorbell_file(void);
