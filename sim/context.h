#pragma once
#include "call.h"
#include "object.h"

#define FIRST_API_VERSION 3010
#define MODERN_API_VERSION 3020

// It owns its streams, events, modules and allocations. Its address is never reused.
struct CUctx_st {
    struct object object;
    CUdevice device;
    bool primary;
    bool active;
    bool ending; // its kernels stop waiting
    unsigned retained;
    unsigned attached;
    unsigned flags;
    unsigned api_version;
    unsigned peers; // a bit for each device whose memory its kernels may use
    uint64_t id;
    CUresult fault; // sticky
    size_t limits[CU_LIMIT_MAX];
    uint64_t cost; // in device memory
    CUfunc_cache cache_config;
    CUstream legacy_stream;
    char *printed; // by kernels, since the last synchronization
    size_t printed_size;
};

CUcontext context_current(void);

// Checks a handle, and turns a null one into the current context.
CUresult context_resolve(CUcontext *context);

// The handle, which is valid before the context is retained.
CUcontext context_primary(CUdevice device);

// Ends a synchronizing call: writes out what kernels printed, and returns the sticky fault.
CUresult context_report(CUcontext context);
