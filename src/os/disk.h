// Space on a file system.
#pragma once
#include <stdint.h>

// What a cache in the folder may still take. A reserve stays free for files that matter more.
uint64_t disk_room_for_cache(const char *folder);

// What the files in and below the folder take.
uint64_t disk_usage_of(const char *folder);

// Removes those files, and keeps the folders.
void disk_empty(const char *folder);
