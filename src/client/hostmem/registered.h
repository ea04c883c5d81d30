// cuMemHostRegister. The worker registers the program's own pages, once they are in a file.
#pragma once
#include "client/state/allocations.h"

CUresult registration_add(struct span bytes, unsigned flags);

// Its record has been taken, and no work uses it.
CUresult registration_remove(const struct allocation *registration);

// After the context has ended, which unpinned its memory.
void registrations_release_all(struct context *context);
