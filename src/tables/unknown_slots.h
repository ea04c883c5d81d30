// One tiny function for each slot of each table, so that an unknown call can be named.
#pragma once
#define TABLE_LIMIT 12
#define SLOT_LIMIT 100
#define UNKNOWN_SLOT_BYTES 16
