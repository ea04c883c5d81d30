// For programs that end at the first call that fails.
#pragma once
#include <stdio.h>
#include <stdlib.h>

#define OK(call) check(call, #call)

static inline void check(int result, const char *call)
{
    if (result) {
        fprintf(stderr, "%s gave %d\n", call, result);
        exit(EXIT_FAILURE);
    }
}
