// Slots that have a file of their own.
#pragma once
#include <stdint.h>

#include "protocol/cuda_api.h"

typedef void (*storage_destructor)(CUcontext context, void *key, void *value);

CUresult context_storage_put(CUcontext context, void *key, void *value,
                             storage_destructor destructor);
CUresult context_storage_delete(CUcontext context, void *key);
CUresult context_storage_get(void **value, CUcontext context, void *key);

// What the runtime checks before it trusts a driver. `addresses` are those of the runtime table,
// of the handshake's table, and of its slot's function.
CUresult handshake_answer(uint32_t version, uint64_t seconds, const void *const addresses[3],
                          uint64_t answer[2]);
