// The open files that a server or a gateway starts with.
#pragma once

// Points the descriptor at /dev/null.
void descriptor_silence(int descriptor);

// Closes all that were inherited, so that workers do not get them, except the standard three and
// `kept`. Opens any of those three that is closed, so that no socket takes its number.
void descriptors_tidy(int kept);
