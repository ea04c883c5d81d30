// Running a function in a child process, so that the libraries it loads, and their crashes and
// hangs, stay out of this one.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#define PROBLEM_BYTES 700

// The child works on a copy of `data`, which is copied back if it returns. If it does not, the
// result is false and `problem` says how it ended.
bool child_call(void (*work)(void *data), void *data, size_t size, unsigned timeout_s,
                char problem[PROBLEM_BYTES]);
