#pragma once
#include <stdint.h>

// A number that the processes of one job share, and that is never zero. It comes from CULVERT_JOB,
// Slurm's job, torchrun's run or else the process group.
uint64_t own_job(void);
