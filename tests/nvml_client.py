"""Programs that use NVML, for test_nvml.py: `nvml_client.py CASE [ARGUMENT]...`"""

import os
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import (
    CDLL,
    CFUNCTYPE,
    POINTER,
    byref,
    c_char_p,
    c_int,
    c_size_t,
    c_uint,
    c_uint64,
    c_void_p,
    cast,
    create_string_buffer,
)

SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION = range(5)
NOT_FOUND, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED, TIMEOUT = 6, 7, 9, 10
FUNCTION_NOT_FOUND, GPU_IS_LOST, MEMORY, VERSION_MISMATCH = 13, 15, 20, 25
SMI_TABLE = bytes.fromhex("c4fe3e6cc98f6c4ea327ee696e12f7c4")
UNTOUCHED = b"\xee"

nvml = CDLL("libnvidia-ml.so.1")


def fetch(function, *inputs, kind=c_uint):
    output = kind()
    outcome = function(*inputs, byref(output))
    assert outcome == SUCCESS, outcome
    return output if kind is c_void_p else output.value


def gpu(index=0):
    return fetch(nvml.nvmlDeviceGetHandleByIndex_v2, index, kind=c_void_p)


def text_of(function, device):
    text = create_string_buffer(96)
    assert function(device, text, len(text)) == SUCCESS
    return text.value


def marked(size, start=b""):
    return create_string_buffer(start.ljust(size, UNTOUCHED), size)


def start_cuda():
    cuda = CDLL("libcuda.so.1")
    assert cuda.cuInit(0) == SUCCESS
    return cuda


def smi_slot(number, *parameters):
    table = c_void_p()
    assert nvml.nvmlInternalGetExportTable(byref(table), SMI_TABLE) == SUCCESS
    slots = cast(table, POINTER(c_size_t))
    assert number < slots[0] // 8
    return CFUNCTYPE(c_int, *parameters)(slots[number])


def running(function, stride):
    count = c_uint(0)
    if function(gpu(), byref(count), None) == SUCCESS:
        return []
    entries = marked(stride * (count.value + 1))
    assert function(gpu(), byref(count), entries) == SUCCESS
    assert entries.raw[-stride:] == UNTOUCHED * stride
    return [entries.raw[i * stride : (i + 1) * stride] for i in range(count.value)]


def pids(entries):
    return sorted(struct.unpack_from("<I", entry)[0] for entry in entries)


def counts_initialisations():
    device = gpu()
    assert nvml.nvmlInitWithFlags(0) == SUCCESS
    assert nvml.nvmlShutdown() == SUCCESS
    assert fetch(nvml.nvmlDeviceGetPowerUsage, device) == 70000
    assert [nvml.nvmlShutdown(), nvml.nvmlShutdown()] == [SUCCESS, UNINITIALIZED]
    assert nvml.nvmlDeviceGetPowerUsage(device, byref(c_uint())) == UNINITIALIZED
    assert fetch(nvml.nvmlSystemGetCudaDriverVersion_v2) >= 13000
    assert nvml.nvmlInit_v2() == SUCCESS
    assert fetch(nvml.nvmlDeviceGetPowerUsage, gpu()) == 70000


def writes_text_up_to_its_end():
    name = marked(64)
    assert nvml.nvmlDeviceGetName(gpu(), name, 4) == INSUFFICIENT_SIZE
    assert name.raw == UNTOUCHED * 64
    assert nvml.nvmlDeviceGetName(gpu(), name, 64) == SUCCESS
    assert name.raw == b"culvert simulated GPU\0".ljust(64, UNTOUCHED)


def rejects_bad_arguments():
    assert nvml.nvmlDeviceGetHandleByIndex_v2(99, byref(c_void_p())) == INVALID_ARGUMENT
    assert nvml.nvmlDeviceGetPowerUsage(gpu(), None) == INVALID_ARGUMENT
    assert nvml.nvmlDeviceGetHandleByUUID(b"GPU-0", byref(c_void_p())) == NOT_FOUND
    events = fetch(nvml.nvmlEventSetCreate, kind=c_void_p)
    for wrong in None, c_void_p(0xDEAD0000), events:
        assert nvml.nvmlDeviceGetPowerUsage(wrong, byref(c_uint())) == INVALID_ARGUMENT
    assert nvml.nvmlDeviceGetName(gpu(), marked(64), -1) == INVALID_ARGUMENT
    assert nvml.nvmlDeviceGetCpuAffinity(gpu(), 1 << 20, marked(8 << 20)) == MEMORY
    assert nvml.nvmlDeviceGetIrqNum(gpu(), byref(c_uint())) == FUNCTION_NOT_FOUND
    nvml.nvmlErrorString.restype = c_char_p
    assert [nvml.nvmlErrorString(code) for code in (3, -1)] == [b"Not Supported", b"Unknown Error"]


def sizes_structs_by_their_version():
    memory = marked(48, struct.pack("<I", 2 << 24 | 40))
    assert nvml.nvmlDeviceGetMemoryInfo_v2(gpu(), memory) == SUCCESS
    assert struct.unpack_from("<Q", memory, 8) == (16 << 30,)
    assert memory.raw[40:] == UNTOUCHED * 8
    for word in 0, 0xFFFFFFFF, 1 << 24 | 4:
        memory = marked(4, struct.pack("<I", word))
        assert nvml.nvmlDeviceGetMemoryInfo_v2(gpu(), memory) == VERSION_MISMATCH


def keeps_to_old_layouts():
    old, new = marked(68), marked(68)
    assert nvml.nvmlDeviceGetPciInfo(gpu(), old) == SUCCESS
    assert nvml.nvmlDeviceGetPciInfo_v3(gpu(), new) == SUCCESS
    assert old.raw == new.raw[:36] + UNTOUCHED * 32
    assert old.value == b"0000:01:00.0"


def carries_lists():
    count, clocks = c_uint(1), (c_uint * 2)()
    assert nvml.nvmlDeviceGetSupportedMemoryClocks(gpu(), byref(count), clocks) == INSUFFICIENT_SIZE
    assert nvml.nvmlDeviceGetSupportedMemoryClocks(gpu(), byref(count), clocks) == SUCCESS
    assert (count.value, list(clocks)) == (2, [2619, 1593])

    count, places = c_uint(0xFFFFFFFF), marked(24)
    assert nvml.nvmlDeviceGetGpuInstancePossiblePlacements_v2(gpu(), 0, places, byref(count)) == 0
    assert (count.value, places.raw) == (2, struct.pack("<4I", 0, 4, 4, 4) + UNTOUCHED * 8)

    field, power_now = struct.Struct("<I24xII4x"), 186
    values = create_string_buffer(field.pack(1, 0, 0) + field.pack(power_now, 0, 0), 2 * field.size)
    assert nvml.nvmlDeviceGetFieldValues(gpu(), 2, values) == SUCCESS
    assert list(field.iter_unpack(values.raw)) == [(1, NOT_SUPPORTED, 0), (power_now, 0, 70000)]


def waits_for_events_without_blocking_others():
    events, data = fetch(nvml.nvmlEventSetCreate, kind=c_void_p), marked(32)
    start = time.monotonic()
    assert nvml.nvmlEventSetWait_v2(events, data, 100) == TIMEOUT
    assert time.monotonic() - start >= 0.1
    threading.Timer(0.1, nvml.nvmlDeviceRegisterEvents, (gpu(), c_uint64(8), events)).start()
    assert nvml.nvmlEventSetWait_v2(events, data, 50000) == SUCCESS
    assert struct.unpack_from("<2Q", data) == (gpu().value, 8)
    assert [nvml.nvmlEventSetFree(events) for _ in range(2)] == [SUCCESS, INVALID_ARGUMENT]


def pins_the_calling_thread():
    allowed = os.sched_getaffinity(0)
    if 0 in allowed:
        assert nvml.nvmlDeviceSetCpuAffinity(gpu()) == SUCCESS
        assert os.sched_getaffinity(0) == {0}
    assert nvml.nvmlDeviceClearCpuAffinity(gpu()) == SUCCESS
    assert os.sched_getaffinity(0) >= allowed


def survives_threads_and_forks():
    devices = [gpu(0), gpu(1)]

    def ask(which, times):
        return {fetch(nvml.nvmlDeviceGetIndex, devices[which]) for _ in range(times)}

    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(ask, thread % 2, 1000) for thread in range(4)]
        children = []
        for _ in range(3):
            if not (child := os.fork()):
                os._exit(ask(1, 100) != {1})
            children.append(child)
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0]
        assert [answer.result() for answer in answers] == [{0}, {1}, {0}, {1}]


def answers_nvidia_smi():
    bus_id = create_string_buffer(34)
    assert smi_slot(81, c_uint, c_char_p, c_uint)(1, bus_id, len(bus_id)) == SUCCESS
    assert bus_id.value == b"00000000:02:00.0"
    assert fetch(smi_slot(230, c_void_p, c_void_p), gpu()) == 5
    assert smi_slot(240, c_void_p, c_void_p)(gpu(), byref(c_uint())) == NOT_SUPPORTED


def unknown_slots():
    assert smi_slot(300)() == NOT_SUPPORTED
    assert nvml.nvmlInternalGetExportTable(byref(c_void_p()), bytes(range(16))) == INVALID_ARGUMENT


def refusals():
    for _ in range(2):
        assert nvml.nvmlDeviceSetPowerManagementLimit(gpu(), 100000) == NO_PERMISSION
        assert nvml.nvmlGpmSampleAlloc(byref(c_void_p())) == NOT_SUPPORTED


def offered_devices(hidden_uuid):
    cuda = start_cuda()
    count = fetch(nvml.nvmlDeviceGetCount_v2)
    assert count == fetch(cuda.cuDeviceGetCount)
    for index in range(count):
        uuid, expected = text_of(nvml.nvmlDeviceGetUUID, gpu(index)), create_string_buffer(16)
        assert cuda.cuDeviceGetUuid_v2(expected, index) == SUCCESS
        assert uuid.decode().replace("-", "") == "GPU" + expected.raw.hex()
        found = fetch(nvml.nvmlDeviceGetHandleByUUID, uuid, kind=c_void_p)
        assert fetch(nvml.nvmlDeviceGetIndex, found) == index
        print(uuid.decode()[:6])
    assert nvml.nvmlDeviceGetHandleByUUID(hidden_uuid.encode(), byref(c_void_p())) == NOT_FOUND
    room, nearest = c_uint(8), (c_void_p * 8)()
    assert nvml.nvmlDeviceGetTopologyNearestGpus(gpu(), 0, byref(room), nearest) == SUCCESS
    assert nearest[: room.value] == [gpu(1).value]


def device_count():
    print(fetch(nvml.nvmlDeviceGetCount_v2))


def holds_the_gpu():
    start_cuda()
    print("ready", flush=True)
    sys.stdin.read()


def processes(*others):
    expected = sorted([os.getpid(), *map(int, others)])
    start_cuda()
    assert pids(running(nvml.nvmlDeviceGetComputeRunningProcesses_v3, 24)) == expected
    assert pids(running(nvml.nvmlDeviceGetComputeRunningProcesses, 16)) == expected
    entries = running(smi_slot(213, c_void_p, c_void_p, c_void_p), 4128)
    assert pids(entries) == expected
    assert {entry[32:].partition(b"\0")[0].decode() for entry in entries} == {sys.executable}

    details, head = (c_uint * 8 * 4)(), struct.Struct("<3I4xQ")
    address = cast(details, c_void_p).value
    request = create_string_buffer(head.pack(1 << 24 | head.size, 0, 4, address), head.size)
    assert nvml.nvmlDeviceGetRunningProcessDetailList(gpu(), request) == SUCCESS
    assert sorted(detail[0] for detail in details[: head.unpack(request)[2]]) == expected


def loses_its_worker():
    device, power = gpu(), c_uint()
    print("ready", flush=True)
    sys.stdin.readline()
    print(*(nvml.nvmlDeviceGetPowerUsage(device, byref(power)) for _ in range(2)), power.value)


if __name__ == "__main__":
    if outcome := nvml.nvmlInit_v2():
        sys.exit(outcome)
    globals()[sys.argv[1]](*sys.argv[2:])
