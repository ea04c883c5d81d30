#pragma once
#include "culvert/mem.h"

#define ERROR_TEXT_BYTES 512
#define OUT_OF_MEMORY "the host is out of memory"

// Sets the text of culvert_mem_error. That text may itself be an argument.
__attribute__((format(printf, 1, 2))) void error_set(const char *format, ...);

#define FAIL(result, ...) (error_set(__VA_ARGS__), result)
#define FAIL_NULL(what) FAIL(CULVERT_MEM_INVALID, "%s: %s must not be NULL", __func__, what)
#define FAIL_NO_MEMORY() FAIL(CULVERT_MEM_NO_MEMORY, OUT_OF_MEMORY)
