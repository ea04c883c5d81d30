// Linear copies whose host memory has a second copy beside a remote worker.
#pragma once
#include <stdbool.h>

#include "protocol/private_calls.h"

enum host_source {
    NO_HOST_SOURCE,
    PROGRAMS_SOURCE, // the program may write it until the copy's turn comes
    FINISHED_SOURCE, // it holds the bytes already
};

// The stream is not being captured.
CUresult copy_remote(struct linear_copy copy, CUstream stream, enum host_source source,
                     bool to_host);

// For whatever may release work that an early upload waits behind: a call on the stream, or with
// NULL the end of a callback.
void uploads_recheck(const CUstream *stream);
