"""Profilers get the GPU's work through culvert's CUPTI."""

import json
import shutil
import sys
from collections import Counter, namedtuple
from pathlib import Path

import pytest
from harness import MODES, assert_passes_silently, finish
from relay import Relay
from tls_server import TlsServer

Record = namedtuple("Record", "kind name correlation start end amount place")
GPU_KINDS = ("kernel", "copy", "fill")
UPLOAD_BYTES = 3 << 20
DRIFT = 1e-3  # what the conversion of clocks may add to a length
WAITING_CLIENT = """
import ctypes, sys
cupti, cuda = ctypes.CDLL("libcupti.so.13"), ctypes.CDLL("libcuda.so.1")
assert cuda.cuInit(0) == 0
for line in sys.stdin:
    print(eval(line), flush=True)
"""
TOOLS_TABLE = bytes.fromhex("2c8e0ad80710ab4e90dd54719fe5f74b")
DEBUGGER = """
import ctypes, os, signal, sys
from pathlib import Path
TRACE_ME, CONTINUE = 0, 7
Path("/proc/self/comm").write_text(sys.argv[1])
ptrace = ctypes.CDLL(None).ptrace
if not (child := os.fork()):
    assert ptrace(TRACE_ME, 0, None, None) == 0
    os.execv(sys.argv[2], sys.argv[2:])
while os.WIFSTOPPED(status := os.waitpid(child, 0)[1]):
    stop = os.WSTOPSIG(status)
    ptrace(CONTINUE, child, None, ctypes.c_long(0 if stop == signal.SIGTRAP else stop))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def profiles_from(result):
    def parse(line):
        kind, name, *numbers = line.split()
        return Record(kind, name, *map(int, numbers))

    assert result.returncode == 0, result.stderr
    return [list(map(parse, part.splitlines())) for part in result.stdout.split("\n\n")[:2]]


def of_kind(records, *kinds):
    return [record for record in records if record.kind in kinds]


def check_profile(records, launches):
    calls = {call.correlation: call for call in of_kind(records, "call")}
    operators = {link.correlation: link.amount for link in of_kind(records, "operator")}
    kernels = of_kind(records, "kernel")
    assert Counter((k.name, k.amount, calls[k.correlation].name) for k in kernels) == {
        ("fold_word", 1, "cuLaunchKernel"): launches,
        ("fold_word", 2, "cuLaunchKernel"): 1,
        ("fold_word", 3, "cudaGraphLaunch_v10000"): 2,
        ("await_word", 1, "cuLaunchKernel"): 1,
    }
    assert all(operators[kernel.correlation] == kernel.amount for kernel in kernels)
    assert len({kernel.place for kernel in kernels}) == 2
    assert len({call.place for call in calls.values()}) == 2
    assert sorted((r.name, r.amount) for r in of_kind(records, "copy", "fill")) == [
        ("-", 100),
        ("pageable", UPLOAD_BYTES),
    ]
    last_wait = calls[max(calls)]
    assert last_wait.name == "cudaDeviceSynchronize_v3020"
    slack = (last_wait.end - calls[min(calls)].start) * DRIFT
    for work in of_kind(records, *GPU_KINDS):
        began = calls[work.correlation].start
        assert began - slack <= work.start <= work.end <= last_wait.end + slack


def check_both(result, launches):
    first, second = profiles_from(result)
    assert result.stderr == ""
    check_profile(first, launches)
    check_profile(second, 1)
    assert not of_kind(first, "callback")
    launched = {
        (k.name, k.correlation, k.amount) for k in of_kind(second, "kernel") if k.amount < 3
    }
    assert {(c.name, c.correlation, c.amount) for c in of_kind(second, "callback")} == launched


@pytest.mark.concurrent
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("start", [[], ["early"]], ids=["after cuInit", "before cuInit"])
def test_work_is_shown_under_its_call_and_operator(build, server, mode, start):
    check_both(server.run(build.program("profiled"), 50, *start, env=MODES[mode]), 50)


def test_a_long_profile_loses_nothing(build, server):
    check_both(server.run(build.program("profiled"), 70000), 70000)


def test_over_a_slow_link(build, short_path):
    with (
        TlsServer(build, short_path) as server,
        Relay(build, server.endpoint, "--rtt", "10") as relay,
    ):
        env = server.client_environment(relay.address)
        check_both(build.run(build.program("profiled"), 50, env=env), 50)


def test_a_client_sees_only_its_own_work(build, server):
    clients = [server.start(build.program("profiled"), count) for count in (300, 400)]
    for client, count in zip(clients, (300, 400), strict=True):
        check_both(finish(client), count)


def ask(client, expression):
    print(expression, file=client.stdin, flush=True)
    return client.stdout.readline().strip()


def test_the_worker_loads_cupti_only_for_a_profile(build, start_server):
    server = start_server("--no-confine")
    client = server.start(sys.executable, "-c", WAITING_CLIENT, env=build.preload())
    assert ask(client, "cupti.cuptiGetVersion(ctypes.byref(ctypes.c_int()))") == "0"
    maps = Path(f"/proc/{server.workers().pop()}/maps")
    assert "libcupti" not in maps.read_text()
    assert ask(client, "cupti.cuptiActivityEnable(10)") == "0"
    assert "libcupti" in maps.read_text()


def test_what_is_not_supported_is_refused_and_named_once(build, server):
    client = server.start(sys.executable, "-c", WAITING_CLIENT, env=build.preload())
    for call in 2 * ["cuptiProfilerInitialize(None)", "cuptiActivityEnable(6)"]:
        assert ask(client, f"cupti.{call}") == "27"
    function, kind = finish(client).stderr.splitlines()
    assert "cuptiProfilerInitialize is not supported" in function and "kind 6" in kind


def test_a_tool_that_asks_for_the_drivers_table_is_told_once(build, server):
    client = server.start(sys.executable, "-c", WAITING_CLIENT, env=build.preload())
    call = f"cuda.cuGetExportTable(ctypes.byref(ctypes.c_void_p()), {TOOLS_TABLE!r})"
    assert "0" not in {ask(client, call), ask(client, call)}
    (line,) = finish(client).stderr.splitlines()
    assert "compute-sanitizer" in line and "run them on the GPU's machine" in line


@pytest.mark.parametrize("name", ["cuda-gdb", "cuda-gdb-minimal", "gdb"])
def test_cuda_gdb_is_told_and_other_debuggers_are_not(build, server, name):
    program = build.program("steps"), 2
    env = {"LSAN_OPTIONS": "detect_leaks=0"}  # it cannot run in a traced process
    result = server.run(sys.executable, "-c", DEBUGGER, name, *program, env=env)
    assert result.returncode == 0, result.stderr
    told = ["cuda-gdb" in line for line in result.stderr.splitlines()]
    assert told == ([] if name == "gdb" else [True])


def test_a_server_without_cupti_says_what_to_install(build, start_server, short_path):
    """A toolkit's CUPTI may be found instead, which refuses the simulator."""
    short_path.chmod(0o755)
    shutil.copy(build.sim_dir / "libcuda.so.1", short_path)
    server = start_server("--driver", str(short_path / "libcuda.so.1"))
    result = server.run(build.program("profiled"), 1)
    for records in profiles_from(result):
        assert len(of_kind(records, "refused")) == 3 and not of_kind(records, *GPU_KINDS)
        assert of_kind(records, "call")
    (line,) = result.stderr.splitlines()
    assert "install the CUPTI" in line
    report = server.run(build.culvert, "doctor")
    assert "remedy: on the server, install the CUPTI" in report.stdout


def test_the_trace_has_the_gpus_side(build, server, tmp_path):
    trace = tmp_path / "trace"
    result = server.run(build.program("steps"), 3, env={"CULVERT_TRACE": str(trace)})
    assert_passes_silently(result)
    events = json.loads(trace.read_text().rstrip(",\n") + "]")
    on_gpu = [event for event in events if event["cat"] == "gpu"]
    assert Counter((event["name"], event["args"]["bytes"]) for event in on_gpu) == {
        ("fill", 1): 1,
        ("copy to the GPU", 4): 3,
        ("copy to the GPU", 1 << 20): 3,
        ("copy from the GPU", 4): 3,
    }
    sent = {e["args"]["correlation"] for e in events if e["cat"] in ("queued", "waiting")}
    assert {event["args"]["correlation"] for event in on_gpu} <= sent - {0}
    assert {event["tid"] for event in on_gpu} == {e["tid"] for e in events if e["ph"] == "M"}
