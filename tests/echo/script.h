// What the echo driver and its caller agree on.
#pragma once
#include <stdbool.h>

#include "base/numbers.h"
#include "protocol/cuda_api.h"

// The caller steers the driver through cuLogsDumpToMemory with these flags, and so in order with
// its other calls. The buffer goes in as a script, and comes back with the notes so far.
#define SCRIPT_FLAGS 0xec40ec40U

struct script {
    char watched[64]; // other calls succeed, and leave no notes
    CUresult result;
    uint64_t salt; // changes every answer
    char notes[4000];
};

// Device addresses lie in the band that the client holds for the worker.
#define GIVEN_ADDRESSES ((uint64_t)8 << 40)
#define ANSWERED_ADDRESSES ((uint64_t)4 << 40)
#define ADDRESS_SPREAD ((uint64_t)1 << 41)
#define SIZE_LIMIT (16 * GIB)

static inline bool is_on_device(uint64_t address)
{
    return address >= ANSWERED_ADDRESSES && address < GIVEN_ADDRESSES + ADDRESS_SPREAD;
}

// The driver finds the end of an image by these bytes, with no knowledge of its format.
#define IMAGE_END "IMAGEEND"
#define IMAGE_END_BYTES 8

#define DESCRIPTOR_HANDLE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

// The lowest byte of a function's handle is its number of parameters.
#define PARAMETER_LIMIT 256
#define PARAMETER_STRIDE 32

static inline size_t parameter_count(const void *function)
{
    return (uintptr_t)function % PARAMETER_LIMIT;
}

static inline size_t parameter_size(size_t index)
{
    static const size_t sizes[] = {8, 4, 1, 24, 2, 16, 3};
    return sizes[index % COUNT_OF(sizes)];
}

// One end of a strided copy, in whichever struct it came.
struct side {
    CUmemorytype type;
    uint64_t base; // an address or an array
    size_t x, y, z;
    size_t pitch, height;
};
