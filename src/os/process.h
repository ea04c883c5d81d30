// This process's descriptors, and what /proc says of any process.
#pragma once
#include <stdint.h>
#include <sys/types.h>

// Points the descriptor at /dev/null.
void descriptor_silence(int descriptor);

// Closes all that were inherited, so that workers do not get them, except the standard three and
// `kept`. Opens any of those three that is closed, so that no socket takes its number.
void descriptors_tidy(int kept);

#define PROCESS_NAME_BYTES 16

// The name of its command, which a process can set to any bytes. Empty if it cannot be read.
void process_name(pid_t pid, char name[PROCESS_NAME_BYTES]);

// The process that traces this one, such as a debugger, or zero.
pid_t process_tracer(void);

struct pid_depth {
    unsigned depth;  // how many pid namespaces hold the process, as /proc sees it; 0 if unknown
    unsigned own_id; // in the innermost
    ino_t innermost; // 0 if this user may not look
};

struct pid_depth pid_depth_of(pid_t pid);

struct process_usage {
    uint64_t private_bytes; // with what is swapped out
    uint64_t shared_bytes;  // of memory files
    uint64_t threads;
};

// All zeros if it has ended. A `pid` of zero is this process.
struct process_usage process_usage_of(pid_t pid);

// Zero if the process has this one's pid namespace, user namespace and root folder. Otherwise a
// number for its container; if that cannot be told, one that nobody else has. It reads only what
// any user may.
uint64_t process_container(pid_t pid);
