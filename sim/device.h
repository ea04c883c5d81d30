// The devices that this process sees.
#pragma once
#include "call.h"
#include "hardware.h"

#define MULTIPROCESSORS 132
#define MAX_BLOCK_THREADS 1024
#define MAX_BLOCK_DEPTH 64
#define MAX_GRID_HEIGHT 65535
#define MAX_RESIDENT_BLOCKS 32
#define MAX_RESIDENT_THREADS 2048
#define DEFAULT_SHARED_BYTES (48 * 1024)
#define RESERVED_SHARED_BYTES 1024
#define MAX_SHARED_BYTES (227 * 1024)

// Applies CUDA_VISIBLE_DEVICES.
CUresult devices_discover(void);

CUresult device_check(CUdevice device);
int device_physical(CUdevice device);
