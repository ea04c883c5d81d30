#include "client/hostmem/host_files.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "client/hostmem/pinned.h"
#include "client/hostmem/pinned_limits.h"
#include "client/rpc/connection.h"
#include "os/shared_file.h"

pthread_mutex_t host_files_lock = PTHREAD_MUTEX_INITIALIZER;

// A remote program goes by the nodes of the GPU's machine, and a kernel without NUMA lists none.
CUresult find_numa_node(const CUmemLocation *location, CUmemAllocationType type, int *node)
{
    char path[64];
    snprintf(path, sizeof path, "/sys/devices/system/node/node%d", location->id);
    *node = location->type == CU_MEM_LOCATION_TYPE_HOST ? ANY_NUMA_NODE : location->id;
    bool exists = location->type == CU_MEM_LOCATION_TYPE_HOST ||
                  (location->type == CU_MEM_LOCATION_TYPE_HOST_NUMA && *node >= 0 &&
                   (!*node || connection.remote || access(path, F_OK) == 0));
    return connection_check()
               ?: exists && type == CU_MEM_ALLOCATION_TYPE_PINNED ? CUDA_SUCCESS
                                                                  : CUDA_ERROR_INVALID_VALUE;
}

// The policy stays with the file, for whoever faults its pages in. A container may forbid it.
static void prefer_node(int file, uint64_t size, int node)
{
    unsigned long nodes[16] = {0};
    const size_t word_bits = 8 * sizeof *nodes;
    void *whole = (size_t)node < COUNT_OF(nodes) * word_bits
                      ? mmap(NULL, size, PROT_NONE, MAP_SHARED, file, 0)
                      : MAP_FAILED;
    if (whole == MAP_FAILED)
        return;
    nodes[node / word_bits] = 1UL << node % word_bits;
    syscall(SYS_mbind, whole, size, MPOL_PREFERRED, nodes, COUNT_OF(nodes) * word_bits + 1, 0);
    munmap(whole, size);
}

int host_file_create(uint64_t size, int numa_node, const void *header, size_t header_size)
{
    int file = size < header_size ? -1 : shared_file_create("culvert-host", size);
    if (file < 0 || pwrite(file, header, header_size, 0) != (ssize_t)header_size) {
        explain_shared_memory_failure(PAGE_BYTES);
        close(file);
        return -1;
    }
    if (numa_node != ANY_NUMA_NODE)
        prefer_node(file, size, numa_node);
    return file;
}

bool host_file_read_header(int descriptor, uint64_t magic, void *header, size_t header_size)
{
    return fcntl(descriptor, F_GET_SEALS) > 0 &&
           pread(descriptor, header, header_size, 0) == (ssize_t)header_size &&
           memcmp(header, &magic, sizeof magic) == 0;
}

CUresult host_file_export(int *descriptor, int file)
{
    int copy = fcntl(file, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    *descriptor = copy;
    shares_with_other_processes = true;
    return CUDA_SUCCESS;
}

CUresult refuse_remote_sharing(void)
{
    return connection.remote
               ? REFUSE("sharing host memory over a network", "share device memory instead")
               : CUDA_SUCCESS;
}

static bool is_device(const CUmemLocation *location)
{
    return location->type == CU_MEM_LOCATION_TYPE_DEVICE &&
           (unsigned)location->id < min_u64(connection.device_count, HOST_ACCESS_DEVICE_LIMIT);
}

static bool is_valid_grant(const CUmemAccessDesc *grant)
{
    return grant->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE
               ? is_device(&grant->location) || is_on_host(&grant->location)
               : (unsigned)grant->flags <= CU_MEM_ACCESS_FLAGS_PROT_READ &&
                     is_device(&grant->location);
}

CUresult host_access_set(struct host_access *access, const CUmemAccessDesc *grants, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!grants || !is_valid_grant(&grants[i]))
            return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = 0; i < count; i++)
        if (is_device(&grants[i].location))
            access->by_device[grants[i].location.id] = (uint8_t)grants[i].flags;
    return CUDA_SUCCESS;
}

CUresult host_access_get(const struct host_access *access, CUmemAccess_flags *flags,
                         const CUmemLocation *location)
{
    if (!flags || !location || !(is_on_host(location) || is_device(location)))
        return CUDA_ERROR_INVALID_VALUE;
    *flags =
        is_device(location) ? access->by_device[location->id] : CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
}

void host_files_after_context_change(void)
{
    pthread_mutex_lock(&host_files_lock);
    pinned_adopt_orphans();
    pthread_mutex_unlock(&host_files_lock);
}
