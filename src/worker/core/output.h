#pragma once

// Collects what the driver prints through stdout and stderr, for the client to print as its own.
void output_capture(void);
