"""A client that obeys lines such as `allocate 64`, in MiB, and answers each with a line."""

import struct
import sys
import threading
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


def load_modules(mib):
    """Loads modules of 1 MiB, each unlike the others, and returns how many fitted."""
    for count in range(mib):
        text = b".version 7.0\n// %d %s\n" % (len(buffers), bytes(1 << 20).replace(b"\0", b"x"))
        buffers.append(None)
        if cuda.cuModuleLoadData(byref(c_void_p()), text):
            return count
    return mib


def claim_module(gib):
    header = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, gib << 30)  # of a fatbin
    return cuda.cuModuleLoadData(byref(c_void_p()), header)


def graph_copy(mib):
    stream, graph, source = c_void_p(), c_void_p(), create_string_buffer(mib << 20)
    assert allocate(mib) == cuda.cuStreamCreate(byref(stream), 1) == 0
    assert cuda.cuStreamBeginCapture_v2(stream, 2) == 0
    result = cuda.cuMemcpyHtoDAsync_v2(held[-1][1], source, c_size_t(mib << 20), stream)
    cuda.cuStreamEndCapture(stream, byref(graph))
    return result


def events():
    """Makes them until that fails, and returns the error."""
    while not (result := cuda.cuEventCreate(byref(c_void_p()), 0)):
        pass
    return result


def threads(most):
    """Starts threads that each make a call and stay, and returns how many could."""
    results = []

    def use_cuda(called):
        results.append(start() or room_or_error())
        called.set()
        threading.Event().wait()

    while len(results) < most and not any(results):
        called = threading.Event()
        threading.Thread(target=use_cuda, args=[called], daemon=True).start()
        called.wait()
    return results.count(0)


def room_or_error():
    return cuda.cuMemGetInfo_v2(byref(c_size_t()), byref(c_size_t()))


def nvml_processes():
    nvml, device, count = CDLL("libnvidia-ml.so.1"), c_void_p(), c_uint(64)
    rows = (c_uint64 * 3 * 64)()
    assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(0, byref(device)) == 0
    assert nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, byref(count), rows) == 0
    return " ".join(str(row[0] & 0xFFFFFFFF) for row in rows[: count.value])


def nvml_devices():
    """As `devices`, and it shuts NVML down again."""
    nvml, device, uuid, found = CDLL("libnvidia-ml.so.1"), c_void_p(), create_string_buffer(96), []
    assert nvml.nvmlInit_v2() == 0
    while nvml.nvmlDeviceGetHandleByIndex_v2(len(found), byref(device)) == 0:
        assert nvml.nvmlDeviceGetUUID(device, uuid, 96) == 0
        found.append(str(int(uuid.value[4:6], 16) - 0xC0))
    assert nvml.nvmlShutdown() == 0
    return ",".join(found)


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
