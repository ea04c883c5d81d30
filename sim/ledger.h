// How much memory of each physical device is in use by this process and its siblings, which for a
// worker are the other workers of its server. The caller serializes these calls.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// False if the device has too little left.
bool ledger_charge(int physical, uint64_t bytes);

void ledger_refund(int physical, uint64_t bytes);

uint64_t ledger_in_use(int physical);
uint64_t ledger_own_use(int physical);
uint64_t ledger_use_of(int physical, unsigned pid); // for NVML, which holds nothing itself

// Lists this process as a user of the driver, until it ends.
void ledger_join(void);

// The other processes that have joined. Returns how many were stored.
unsigned ledger_members(unsigned *pids, unsigned capacity);
