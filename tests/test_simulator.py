"""The simulator's own switches. test_programs.py checks how it behaves as a driver."""

import sys

import pytest
from harness import await_log

FIND_AND_LAUNCH = """
import ctypes as c
cuda = c.CDLL("libcuda.so.1")
context, module, function = c.c_void_p(), c.c_void_p(), c.c_void_p()
assert cuda.cuInit(0) == cuda.cuCtxCreate_v2(c.byref(context), 0, 0) == 0
assert cuda.cuModuleLoadData(c.byref(module), b".version 7.0 .entry stranger() {}") == 0
print(cuda.cuModuleGetFunction(c.byref(function), module, b"stranger"))
if function:
    print(cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, None, None, None))
    print(cuda.cuCtxSynchronize())
"""


def test_a_kernel_with_no_twin_is_an_error_that_names_it(build, server):
    result = server.run(sys.executable, "-c", FIND_AND_LAUNCH, env=build.preload())
    assert result.stdout.split() == ["500"], result.stderr
    await_log(server, "stranger")


def test_a_kernel_with_no_twin_can_be_skipped(build, start_server):
    server = start_server(env={"CULVERT_SIM_SKIP_UNKNOWN": "1"})
    result = server.run(sys.executable, "-c", FIND_AND_LAUNCH, env=build.preload())
    assert result.stdout.split() == ["0", "0", "0"], result.stderr


def test_an_injected_fault_strikes_once(build):
    settings = {"CULVERT_SIM_FAIL": "cuInit:1:802"}
    result = build.run_on_simulator(build.program("cases"), "print_result_of_init", env=settings)
    assert result.stdout.split() == ["802", "0"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CULVERT_SIM_FAIL", "cuInit"),
        ("CULVERT_SIM_FAIL", "cuInit:0:1"),
        ("CULVERT_SIM_DEVICES", "9"),
        ("CULVERT_SIM_DEVICES", "two"),
    ],
)
def test_a_bad_setting_is_named_and_ignored(build, name, value):
    command = build.program("cases"), "print_result_of_init"
    result = build.run_on_simulator(*command, env={name: value})
    assert result.stdout.split() == ["0", "0"]
    (line,) = result.stderr.splitlines()
    assert f"{name}={value}" in line


def test_servers_do_not_share_devices(build, start_server):
    first, second = start_server(), start_server()
    holder = first.start(build.program("cases"), "hold_memory_in_a_blocked_call")
    assert holder.stdout.readline() == "holding\n"
    in_use = [s.run(build.program("cases"), "print_memory_in_use").stdout for s in (first, second)]
    assert in_use == ["3\n", "0\n"]
