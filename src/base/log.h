// One-line messages on standard error, filtered by CULVERT_LOG.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>

#define LOG_VARIABLE "CULVERT_LOG"
#define LOG_LEVELS "error|warn|info|debug|trace"

enum log_level {
    LOG_ERROR,
    LOG_WARN,
    LOG_INFO,
    LOG_DEBUG,
    LOG_TRACE
};

bool log_enabled(enum log_level level);

// Control characters are escaped, so a user's text cannot forge a line or drive the terminal.
__attribute__((format(printf, 2, 3))) void log_line(enum log_level level, const char *format, ...);

// If set, it gets each whole line in place of standard error.
extern void (*log_sink)(enum log_level level, const char *line);

// Skips the start that log_line gives a line, and returns its level. Any other line is a warning.
enum log_level log_read_level(const char **line);

#define log_error(...) log_line(LOG_ERROR, __VA_ARGS__)
#define log_warn(...) log_line(LOG_WARN, __VA_ARGS__)
#define log_info(...) log_line(LOG_INFO, __VA_ARGS__)
#define log_debug(...) log_line(LOG_DEBUG, __VA_ARGS__)

#define log_once(level, ...)                                                                       \
    do {                                                                                           \
        static atomic_flag said = ATOMIC_FLAG_INIT;                                                \
        if (!atomic_flag_test_and_set(&said))                                                      \
            log_line(level, __VA_ARGS__);                                                          \
    } while (0)

// For a function that leaves its failure to the caller to report: the cause, "; " and the remedy.
struct problem {
    char text[500];
};

// Always returns false.
__attribute__((format(printf, 2, 3))) bool problem_set(struct problem *problem, const char *format,
                                                       ...);
