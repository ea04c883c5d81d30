#pragma once

// Measures the way to the server through the client library, and says what it costs a program.
void check_link(void);
