// Wakes the manager's loop when a worker stirs its `reports`. A futex cannot be polled, so a thread
// waits for each. Unlike a descriptor, that also reaches the workers of an earlier manager.
#pragma once
#include "wire/account.h"

// Null on failure, with errno set.
struct turns_bell *turns_bell_open(struct account *account);

// For when the worker has ended. The account need not be mapped any more.
void turns_bell_close(struct turns_bell *bell);

// Readable once any bell has rung, until turns_bells_hush. It is -1 before the first is opened.
int turns_bells_descriptor(void);
void turns_bells_hush(void);
