"""Drivers of each release: a program sees what it would directly, up to what culvert knows."""

import re
import sys
from pathlib import Path

import pytest
from harness import MODES, assert_passes_silently, wait_until

OLDER, NEWEST, UNKNOWN = ({"CULVERT_SIM_CUDA": version} for version in ("13000", "13050", "13060"))
MASKED_SINCE_13_0 = {151, 152, 153, 154, 155, 156, 158, 159, 161}
PRELUDE = """
from ctypes import *
cuda = CDLL("libcuda.so.1")
handle = c_void_p()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(byref(handle), 0)
cuda.cuCtxSetCurrent(handle)
"""
ATTRIBUTES = """
cuda.cuDeviceGetDefaultMemPool(byref(handle), 0)
for attribute in range(148, 170):
    values = (c_int * 2)(7, 7)
    print("device", attribute, cuda.cuDeviceGetAttribute(values, attribute, 0), *values)
for attribute in range(9, 20):
    values = (c_int * 3)(7, 7, 7)
    print("pool", attribute, cuda.cuMemPoolGetAttribute(handle, attribute, values), *values)
"""
LOOKUPS = """
import sys
version, status = c_int(), c_int()
print(cuda.cuDriverGetVersion(byref(version)), version.value)
for name in sys.argv[1:]:
    for version in range(12080, 13060, 10):
        handle.value, status.value = 0, 9
        result = cuda.cuGetProcAddress_v2(
            name.encode(), byref(handle), version, c_uint64(0), byref(status)
        )
        print(name, version, result, status.value, bool(handle.value))
"""
EVENT_NODE = """
graph, node = c_void_p(), c_void_p()
cuda.cuGraphCreate(byref(graph), 0)
cuda.cuEventCreate(byref(handle), 0)
for context, unknown in ((0, 0), (0xBAD, 0), (0, 0xBAD)):
    parameters = (c_uint64 * 32)(7, 0, handle.value, context, unknown)
    print(cuda.cuGraphAddNode_v3(byref(node), graph, None, None, c_size_t(0), parameters))
"""
CALLS_OF_THE_CLIENT = """
SIZE, IN_STREAM_ORDER, HOST = 3 << 12, 1, 2
size, device, managed = c_size_t(SIZE), c_uint64(), c_uint64()
cuda.cuMemAlloc_v2(byref(device), size)
cuda.cuStreamCreate(byref(handle), 0)
source, target = create_string_buffer(SIZE), create_string_buffer(SIZE)
write = CFUNCTYPE(None, c_void_p)(lambda _: memset(source, 5, SIZE))
order = (c_int * 6)(IN_STREAM_ORDER)
assert cuda.cuLaunchHostFunc_v2(handle, write, None, 2) == 1
assert cuda.cuLaunchHostFunc_v2(handle, write, None, 1) == 0
assert cuda.cuMemcpyWithAttributesAsync(device, source, size, order, handle) == 0
assert cuda.cuMemcpyWithAttributesAsync(target, device, size, order, handle) == 0
assert cuda.cuMemcpyWithAttributesAsync(target, device, size, (c_int * 6)(), handle) == 1
assert cuda.cuStreamSynchronize(handle) == 0 and target.raw == bytes([5]) * SIZE
cuda.cuMemAllocManaged(byref(managed), size, 1)
places = (c_int * 6)(*[7] * 6)
assert cuda.cuMemGetLocationInfo(managed, size, c_size_t(2 << 12), c_size_t(0), places) == 0
assert list(places) == [HOST, 0, HOST, 0, 7, 7]
"""
RECAPTURE = """
graph = c_void_p()
cuda.cuGraphCreate(byref(graph), 0)
cuda.cuStreamCreate(byref(handle), 0)
for _ in range(2):
    assert cuda.cuStreamBeginRecaptureToGraph(handle, 2, graph, None, None) == 801
"""
TOOL = """
for _ in range(2):
    cuda.cuGetExportTable(byref(handle), bytes.fromhex("2C8E0AD80710AB4E90DD54719FE5F74B"))
"""


def run_python(build, runner, script, settings, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *arguments]
    result = runner(*command, env=build.preload() | settings)
    assert result.returncode == 0, result.stderr
    return result


def attributes_from(result):
    rows = [line.split() for line in result.stdout.splitlines()]
    return {(kind, int(number)): list(map(int, answer)) for kind, number, *answer in rows}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("driver", [OLDER, NEWEST, UNKNOWN], ids=str)
def test_attributes_are_the_drivers_unless_masked_or_unknown(build, start_server, driver, mode):
    known = OLDER if driver == OLDER else NEWEST
    expected = attributes_from(run_python(build, build.run_on_simulator, ATTRIBUTES, known))
    assert expected["pool", 9] == ([1, 7, 7, 7] if driver == OLDER else [0, 1, 7, 7])
    if driver != OLDER:
        expected |= {("device", number): [0, 0, 7] for number in MASKED_SINCE_13_0}
    through = run_python(build, start_server(env=driver).run, ATTRIBUTES, MODES[mode])
    assert attributes_from(through) == expected


@pytest.mark.parametrize("driver", [OLDER, NEWEST, UNKNOWN], ids=str)
def test_lookups_find_what_the_driver_has(build, start_server, driver):
    typedefs = Path(build.cached("CUDA_INCLUDE_DIR"), "cudaTypedefs.h").read_text()
    names = sorted(set(re.findall(r"PFN_(\w+?)_v13\d\d0\b", typedefs)))
    known = OLDER if driver == OLDER else NEWEST
    direct = run_python(build, build.run_on_simulator, LOOKUPS, known, *names).stdout
    is_absent = "cuFuncGetParamCount 13000 0 1 False\ncuFuncGetParamCount 13010 1 9" in direct
    assert is_absent == (driver == OLDER)
    assert run_python(build, start_server(env=driver).run, LOOKUPS, {}, *names).stdout == direct


@pytest.mark.parametrize("driver", [OLDER, NEWEST], ids=str)
@pytest.mark.parametrize("minor", range(1, 6))
def test_newer_runtimes(build, start_server, driver, minor):
    result = start_server(env=driver).run(build.program(f"runtime-cu13.{minor}"))
    assert_passes_silently(result)
    assert result.stdout == f"runtime {13000 + 10 * minor}, 0 wrong\n"


def test_a_nodes_context_is_checked_and_unknown_fields_are_refused(build, server):
    not_simulated, invalid_context, invalid_value = "801", "201", "1"
    results = run_python(build, server.run, EVENT_NODE, {}).stdout.split()
    assert results == [not_simulated, invalid_context, invalid_value]


@pytest.mark.parametrize("mode", MODES)
def test_new_calls_that_the_client_makes_from_older_ones(build, start_server, mode):
    result = run_python(build, start_server(env=NEWEST).run, CALLS_OF_THE_CLIENT, MODES[mode])
    assert_passes_silently(result)


def test_a_tool_is_told_once_what_to_do_instead(build, server):
    (line,) = run_python(build, server.run, TOOL, {}).stderr.splitlines()
    assert "without culvert" in line and "2C8E" not in line


def test_the_server_says_once_what_its_driver_lacks(build, start_server):
    server = start_server(env=OLDER)
    run_python(build, server.run, RECAPTURE, {})
    wait_until(lambda: "driver lacks" in server.log(), "the log has the line")
    assert server.log().count("BeginRecapture needs a function") == 1
