// A worker's view of its account and its tenant's ledger.
#pragma once
#include <stdbool.h>

#include "wire/account.h"

// Never null. Without a manager's files they are private, and set no limit.
extern struct account *own_account;
extern struct ledger *own_ledger;

// Call it first of all. False if the files are there but cannot be used.
bool own_account_open(void);
