// For a function that leaves its failure to the caller to report: the cause, "; " and the remedy.
#pragma once
#include <stdbool.h>

struct problem {
    char text[500];
};

// Always returns false.
__attribute__((format(printf, 2, 3))) bool problem_set(struct problem *problem, const char *format,
                                                       ...);
