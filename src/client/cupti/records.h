// CUPTI's activity records: which kinds a profiler wants, by what clock, and under which of its
// ids.
#pragma once
#include "client/profile/profile.h"

CUptiResult client_cuptiActivityEnable(CUpti_ActivityKind kind);
CUptiResult client_cuptiActivityDisable(CUpti_ActivityKind kind);
CUptiResult client_cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t is_on);
CUptiResult client_cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t is_on);
CUptiResult client_cuptiActivityFlushAll(uint32_t flags);
CUptiResult client_cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock);
CUptiResult client_cuptiGetTimestamp(uint64_t *now);
CUptiResult client_cuptiSetThreadIdType(CUpti_ActivityThreadIdType type);
CUptiResult client_cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                          uint64_t id);
CUptiResult client_cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                         uint64_t *id);
CUptiResult client_cuptiFinalize(void);

// Starts or stops observing calls, as the kinds and the subscriber now need. False if the GPU's
// work is wanted and cannot be had.
bool records_follow_wishes(void);
