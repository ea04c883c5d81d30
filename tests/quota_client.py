"""A client that obeys lines such as `allocate 64`, in MiB, and answers each with a line."""

import sys
from ctypes import CDLL, byref, c_size_t, c_uint, c_uint64, c_void_p, create_string_buffer

cuda = CDLL("libcuda.so.1")
held = []
buffers = []


def start():
    context = c_void_p()
    return (
        cuda.cuInit(0)
        or cuda.cuDevicePrimaryCtxRetain(byref(context), 0)
        or cuda.cuCtxSetCurrent(context)
    )


def keep(call, free, mib, *flags):
    start = c_uint64()
    result = call(byref(start), c_size_t(mib << 20), *flags)
    if not result:
        held.append((free, start))
    return result


def allocate(mib):
    return keep(cuda.cuMemAlloc_v2, cuda.cuMemFree_v2, mib)


def pin(mib):
    return keep(cuda.cuMemAllocHost_v2, cuda.cuMemFreeHost, mib)


def manage(mib):
    return keep(cuda.cuMemAllocManaged, cuda.cuMemFree_v2, mib, 1)


def register(mib):
    buffers.append(create_string_buffer(mib << 20))
    return cuda.cuMemHostRegister_v2(buffers[-1], c_size_t(mib << 20), 0)


def free():
    call, start = held.pop()
    return call(start)


def reset():
    held.clear()
    return cuda.cuDevicePrimaryCtxReset_v2(0) or start()


def round_trip(mib):
    sent = bytes(range(256)) * (mib << 12)
    got, size = create_string_buffer(len(sent)), c_size_t(len(sent))
    return (
        cuda.cuMemcpyHtoD_v2(held[-1][1], sent, size)
        or cuda.cuMemcpyDtoH_v2(got, held[-1][1], size)
        or int(got.raw != sent)
    )


def room():
    available = c_size_t()
    assert cuda.cuMemGetInfo_v2(byref(available), byref(c_size_t())) == 0
    return available.value >> 20


def totals():
    info, total, old = c_size_t(), c_size_t(), c_uint()
    assert cuda.cuMemGetInfo_v2(byref(c_size_t()), byref(info)) == 0
    assert cuda.cuDeviceTotalMem_v2(byref(total), 0) == cuda.cuDeviceTotalMem(byref(old), 0) == 0
    return " ".join(str(size.value >> 20) for size in (info, total, old))


def nvml_memory():
    nvml, device = CDLL("libnvidia-ml.so.1"), c_void_p()
    old, new = (c_uint64 * 3)(), (c_uint64 * 5)(2 << 24 | 40)
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(device)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo(device, old) == 0
    assert nvml.nvmlDeviceGetMemoryInfo_v2(device, new) == 0
    return " ".join(str(size >> 20) for size in [*old, *new[1:]])


def devices():
    """The simulator's numbers of the visible devices."""
    uuid, found = create_string_buffer(16), []
    while cuda.cuDeviceGetUuid_v2(uuid, len(found)) == 0:
        found.append(str(uuid.raw[0] - 0xC0))
    return ",".join(found)


if __name__ == "__main__":
    for line in sys.stdin:
        name, *sizes = line.split()
        print(globals()[name](*map(int, sizes)), flush=True)
