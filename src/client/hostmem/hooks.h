// What host memory needs around the program's calls and callbacks.
#pragma once

void host_memory_start(void);
void host_memory_before_callback(void);
void host_memory_after_callback(void);
