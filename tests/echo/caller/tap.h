#pragma once

#define TAPPED_BYTES_LIMIT 1024 // longer requests only repeat what shorter ones hold

// If ECHO_REQUESTS names a file, appends the requests that the client has sent since the last time.
void tap_requests(void);
