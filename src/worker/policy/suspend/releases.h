// A program that exits releases what it holds. That is no reason to restore it, so while it is
// suspended such calls succeed at once, and are made after the restore if there is one.
#pragma once
#include "protocol/channel.h"
#include "worker/core/driver.h"

// Call it before the checkpoint, with the gate clear.
void releases_prepare(void);

// Whether the call was answered without the driver. The caller serializes these.
bool releases_answer(const struct request_header *header, struct request *request,
                     CUresult *result);

// Call it after the restore, before the gate opens.
void releases_catch_up(void);

// The worker's handlers, by the call's number.
extern call_handler *const *release_handlers;
