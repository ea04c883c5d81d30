#pragma once
#include <stdbool.h>

// Returns once every other thread was seen asleep or has run for a while, so that none is still
// within the few instructions it was at. Sends no signal. False, with the error text, if it fails.
bool threads_await_progress(void);
