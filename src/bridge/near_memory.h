// The near gateway's half of host memory: it acts on the client's notes, and exposes what the bytes
// that it sends point to.
#pragma once
#include "bridge/parcel.h"
#include "wire/notes.h"

// `file` is that of a NOTE_MAP, and stays the caller's.
void near_memory_note(const struct note *note, int file);

// Sends what is due, and all changes if `starts_work`. True if there was anything.
bool near_memory_send(bool starts_work);

// Passes on the fences whose downloads have landed. True if nothing is still on its way.
bool near_memory_catch_up(void);

// For transfers and fences. False if the parcel has to wait.
bool near_memory_receive(const struct parcel *parcel, size_t payload_size);
