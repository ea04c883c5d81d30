// The lines of `culvert doctor`'s report.
#pragma once
#include <stdbool.h>

__attribute__((format(printf, 2, 3))) void found_ok(const char *check, const char *format, ...);

// Something that may matter to some programs.
__attribute__((format(printf, 3, 4))) void found_warning(const char *check, const char *remedy,
                                                         const char *format, ...);

// A warning if `worrying`, and otherwise fine.
__attribute__((format(printf, 4, 5))) void
found_ok_unless(bool worrying, const char *check, const char *remedy, const char *format, ...);

// A further line for the last finding.
__attribute__((format(printf, 1, 2))) void found_detail(const char *format, ...);

// Returns false.
__attribute__((format(printf, 3, 4))) bool found_failure(const char *check, const char *remedy,
                                                         const char *format, ...);

unsigned failures_found(void);
