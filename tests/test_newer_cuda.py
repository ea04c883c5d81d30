"""What culvert does not know, it refuses, even if the server's driver knows it."""

import sys

import pytest
from harness import MODES

NEWER = {"CULVERT_SIM_NEWER": "1"}
PRELUDE = """
from ctypes import *
cuda = CDLL("libcuda.so.1")
handle = c_void_p()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(byref(handle), 0)
cuda.cuCtxSetCurrent(handle)
"""
ATTRIBUTES = """
values = (c_int * 2)(7, 7)
cuda.cuDeviceGetDefaultMemPool(byref(handle), 0)
print(cuda.cuDeviceGetAttribute(values, 152, 0), cuda.cuMemPoolGetAttribute(handle, 9, values))
print(*values)
"""
EVENT_NODE = """
graph, node = c_void_p(), c_void_p()
cuda.cuGraphCreate(byref(graph), 0)
cuda.cuEventCreate(byref(handle), 0)
for context in (0, 0xBAD):
    parameters = (c_uint64 * 32)(7, 0, handle.value, context)
    print(cuda.cuGraphAddNode_v2(byref(node), graph, None, None, c_size_t(0), parameters) == 1)
"""
TOOL = """
for _ in range(2):
    cuda.cuGetExportTable(byref(handle), bytes.fromhex("2C8E0AD80710AB4E90DD54719FE5F74B"))
"""


def run_python(build, runner, script, settings):
    result = runner(sys.executable, "-c", PRELUDE + script, env=build.preload() | settings)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("mode", MODES)
def test_newer_attributes_are_refused_and_nothing_is_written(build, start_server, mode):
    direct = run_python(build, build.run_on_simulator, ATTRIBUTES, NEWER)
    assert direct.stdout.split() == ["0", "0", "1", "7"]
    through = run_python(build, start_server(env=NEWER).run, ATTRIBUTES, MODES[mode])
    assert through.stdout.split() == ["1", "1", "7", "7"]


def test_a_newer_field_of_a_node_does_not_reach_the_driver(build, server):
    assert run_python(build, server.run, EVENT_NODE, {}).stdout.split() == ["False", "True"]


def test_a_tool_is_told_once_what_to_do_instead(build, server):
    (line,) = run_python(build, server.run, TOOL, {}).stderr.splitlines()
    assert "without culvert" in line and "2C8E" not in line
