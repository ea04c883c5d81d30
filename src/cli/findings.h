// The lines of `culvert doctor`'s report.
#pragma once
#include <stdbool.h>

__attribute__((format(printf, 2, 3))) void found_ok(const char *check, const char *format, ...);

// Something that may matter to some programs.
__attribute__((format(printf, 3, 4))) void found_warning(const char *check, const char *remedy,
                                                         const char *format, ...);

// Returns false.
__attribute__((format(printf, 3, 4))) bool found_failure(const char *check, const char *remedy,
                                                         const char *format, ...);

unsigned failures_found(void);
