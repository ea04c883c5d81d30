// What pools of host memory have in common with host memory from cuMemCreate.
#pragma once
#include <pthread.h>

#include "client/state/allocations.h"

#define ANY_NUMA_NODE (-1)
#define HOST_ACCESS_DEVICE_LIMIT 64

// It is held over calls that wait for no work, but for the unpinning of a mapping.
extern pthread_mutex_t host_files_lock;

static inline bool is_on_host(const CUmemLocation *location)
{
    return location && location->type >= CU_MEM_LOCATION_TYPE_HOST &&
           location->type <= CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT;
}

CUresult find_numa_node(const CUmemLocation *location, CUmemAllocationType type, int *node);

// A memory file that starts with those bytes, which tell an importer what it is. -1 on failure,
// which has been explained.
int host_file_create(uint64_t size, int numa_node, const void *header, size_t header_size);

// False unless it is a memory file that starts with that word.
bool host_file_read_header(int descriptor, uint64_t magic, void *header, size_t header_size);

CUresult host_file_export(int *descriptor, int file);

// Each remote process has its own copy of host memory on the server.
CUresult refuse_remote_sharing(void);

// Every device can reach pinned memory, so these flags are only kept to be read back.
struct host_access {
    uint8_t by_device[HOST_ACCESS_DEVICE_LIMIT];
};

CUresult host_access_set(struct host_access *access, const CUmemAccessDesc *grants, size_t count);
CUresult host_access_get(const struct host_access *access, CUmemAccess_flags *flags,
                         const CUmemLocation *location);

void host_files_after_context_change(void);
