// The variables that make a program, and the tools it starts, use culvert's libraries.
#pragma once
#include <stdbool.h>

// Changes this process's environment. Logs any failure.
bool program_environment_set(void);
