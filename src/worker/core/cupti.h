// The server's CUPTI, which is loaded when a client first profiles.
#pragma once
#include "base/log.h"
#include "protocol/activity.h"

#define CUPTI_CALLS(X)                                                                             \
    X(cuptiActivityDisable)                                                                        \
    X(cuptiActivityEnable)                                                                         \
    X(cuptiActivityFlushAll)                                                                       \
    X(cuptiActivityGetNextRecord)                                                                  \
    X(cuptiActivityGetNumDroppedRecords)                                                           \
    X(cuptiActivityRegisterCallbacks)                                                              \
    X(cuptiEnableDomain)                                                                           \
    X(cuptiGetTimestamp)                                                                           \
    X(cuptiSubscribe)

extern struct cupti {
#define AS_MEMBER(name) __typeof__(name) *(name);
    CUPTI_CALLS(AS_MEMBER)
#undef AS_MEMBER
} cupti;

// Fills the table.
bool cupti_load(struct problem *problem);
