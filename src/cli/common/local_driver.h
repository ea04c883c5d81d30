// NVIDIA's libraries on this machine, as a worker would find them.
#pragma once
#include <limits.h>

#include "cli/common/child.h"

// If the loader would find culvert's libraries in place of NVIDIA's, as under `culvert run`, starts
// this program again without them. The loader reads its variables only once.
void leave_client_environment(char **argv);

// Finds the file that the loader takes for a path or soname. It is loaded only in a child process.
// False with the cause in `problem`.
bool local_library_find(const char *name, char path[PATH_MAX], char problem[PROBLEM_BYTES]);
