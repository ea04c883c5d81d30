// Writes records into the buffers that a profiler lends.
#pragma once
#include "protocol/activity.h"

CUptiResult client_cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                                  CUpti_BuffersCallbackCompleteFunc complete);
CUptiResult client_cuptiActivityGetNextRecord(uint8_t *buffer, size_t used,
                                              CUpti_Activity **record);
CUptiResult client_cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream,
                                                     size_t *dropped);

// Writes a record of the newest form, of which `size` bytes are given.
void buffers_add(const void *record, size_t size);
void buffers_note_dropped(size_t count);

// A profiler may skip its flush unless one of its buffers is in use.
void buffers_hold_one(void);
void buffers_hand_back(void);
