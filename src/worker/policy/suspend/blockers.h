// What a checkpoint cannot take along.
#pragma once
#include "protocol/account_suspension.h"
#include "worker/objects/lifetimes.h"

// The first that stands, without asking the driver.
enum blocker blocker_now(void);

// For policies.rules: a blocker whose end cannot be known.
void suspend_block_for_good(enum blocker blocker);
