// The files through which a manager takes over the clients of the last one at the same address.
// Until the folder is open, or if it cannot be, files have no names and end with the manager.
#pragma once
#include <stdbool.h>
#include <stddef.h>

// Has a manager that is draining at the address leave at once, so that its sockets come free.
void run_folder_relieve(const char *address);

// Takes the folder, and removes what dead servers at other addresses have left.
void run_folder_open(const char *address);

void run_folder_mark_draining(void);

// Removes the folder, unless clients stay behind.
void run_folder_close(bool clients_stay);

// Maps a file of this size, which starts as zeros unless it exists and `keeps_old` is set. Returns
// NULL with errno set, or the memory and in `file` a descriptor for the caller to close.
void *run_file_map(const char *name, size_t size, bool keeps_old, int *file);

// Opens both ends of a pipe, neither of which blocks. False with errno set on failure.
bool run_pipe_open(const char *name, int ends[2]);

void run_file_write(const char *name, const char *text);
void run_file_remove(const char *name);

// The suffix of the files that describe a client. Each starts with the line that this makes.
#define CLIENT_FILE_SUFFIX ".client"
#define ACCOUNT_FILE_SUFFIX ".account" // of the file beside it
#define PROCESS_LINE_BYTES 128

// Names a living process, so that no later one can be taken for it. False if it has ended.
bool process_line(int pid, char line[PROCESS_LINE_BYTES]);

// Visits the client files whose workers are alive, and removes the rest. `text` may be cut up.
void run_folder_visit(void (*visit)(int worker, char *text));
