#pragma once
#include "call.h"

// Tells the program's log callback of a failure, on this thread. Returns the result.
CUresult log_failure(CUresult result, const char *name);
