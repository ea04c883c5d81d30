// Accepts connections, and reads their first bytes: a hello, which goes to admission, or the
// preface of a remote client, which goes to a gateway.
#pragma once
#include "server/state/listener.h"

void handshakes_open(const struct listener *listeners, size_t count);
void handshakes_close(void);
bool handshakes_are_done(void);
