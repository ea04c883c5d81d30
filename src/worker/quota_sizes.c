// Programs see their quota as the size of the GPU.
#include "worker/quota_parts.h"

static CUresult get_info(size_t *available, size_t *total)
{
    CUresult result = below->cuMemGetInfo_v2(available, total);
    if (result || !quota_is_limited())
        return result;
    size_t unwanted = 0;
    pools_refresh();
    quota_measure();
    show_gpu_limits(quota_own_gpu(), total ? total : &unwanted, available ? available : &unwanted);
    return result;
}

static void show_in_32_bits(unsigned *total, unsigned *available)
{
    uint64_t wide_total = total ? *total : 0;
    uint64_t wide_available = available ? *available : 0;
    show_gpu_limits(quota_own_gpu(), &wide_total, &wide_available);
    if (total)
        *total = (unsigned)wide_total;
    if (available)
        *available = (unsigned)wide_available;
}

static CUresult get_info_v1(unsigned *available, unsigned *total)
{
    CUresult result = below->cuMemGetInfo(available, total);
    if (!result)
        show_in_32_bits(total, available);
    return result;
}

static CUresult get_total(size_t *total, CUdevice device)
{
    uint64_t unwanted = 0;
    CUresult result = below->cuDeviceTotalMem_v2(total, device);
    if (!result && total)
        show_gpu_limits(0, total, &unwanted);
    return result;
}

static CUresult get_total_v1(unsigned *total, CUdevice device)
{
    CUresult result = below->cuDeviceTotalMem(total, device);
    if (!result)
        show_in_32_bits(total, NULL);
    return result;
}

void quota_wrap_sizes(struct driver *table)
{
    table->cuMemGetInfo = get_info_v1;
    table->cuMemGetInfo_v2 = get_info;
    table->cuDeviceTotalMem = get_total_v1;
    table->cuDeviceTotalMem_v2 = get_total;
}
