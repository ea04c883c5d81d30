"""Runs every case of programs/*.cu on the simulator: directly, and through culvert in each mode."""

import re

import pytest
from harness import MODES, ROOT, assert_passes_silently

TWO_DEVICES = {"CULVERT_SIM_DEVICES": "2"}
CONCURRENT_FILES = {"captures", "flags", "host_functions", "ordering", "reuse"}


def cases_in(*patterns):
    for source in sorted(p for pattern in patterns for p in ROOT.glob(f"tests/programs/{pattern}")):
        for name in re.findall(r"^CASE\((\w+)\)", source.read_text(), re.MULTILINE):
            concurrent = source.stem in CONCURRENT_FILES or "threads" in name
            marks = [pytest.mark.concurrent] if concurrent else []
            yield pytest.param(name, id=f"{source.stem}.{name}", marks=marks)


@pytest.mark.parametrize("case", list(cases_in("*.cu")))
def test_directly(build, case):
    assert_passes_silently(build.run_on_simulator(build.program("cases"), case, env=TWO_DEVICES))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", list(cases_in("*.cu")))
def test_static_runtime(build, start_server, case, mode):
    server = start_server(env=TWO_DEVICES)
    assert_passes_silently(server.run(build.program("cases"), case, env=MODES[mode]))


@pytest.mark.parametrize(
    "case", list(cases_in("*memory.cu", "copies.cu", "devices.cu", "processes.cu", "contexts.cu"))
)
def test_under_swap(build, start_server, case):
    server = start_server("--swap=8M", env=TWO_DEVICES)
    assert_passes_silently(server.run(build.program("cases"), case))


def test_no_batch_of_boxes_runs_past_a_large_allocation(build, server):
    result = server.run(build.program("cases"), "no_batch_of_boxes_runs_past_a_large_allocation")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", list(cases_in("launches.cu", "variables.cu")))
def test_shared_runtime(build, server, case, mode):
    assert_passes_silently(server.run(build.program("cases-shared"), case, env=MODES[mode]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("release", "version"), [("cu11", 11080), ("cu12", 12080)])
def test_older_runtimes(build, server, release, version, mode):
    result = server.run(build.program(f"runtime-{release}"), env=MODES[mode])
    assert_passes_silently(result)
    assert result.stdout == f"runtime {version}, 0 wrong\n"


def assert_blames_first_version_once(result):
    assert result.returncode == 0, result.stderr
    (line,) = result.stderr.splitlines()
    assert "cuCtxCreate" in line and "_v" in line


@pytest.mark.parametrize("mode", MODES)
def test_a_first_version_context_is_explained_once(build, server, mode):
    result = server.run(build.program("cases"), "use_first_version_contexts", env=MODES[mode])
    assert_blames_first_version_once(result)


@pytest.mark.parametrize("mode", MODES)
def test_contexts_from_rust(build, server, mode):
    result = server.run(build.program("contexts-rust"), env=MODES[mode] | build.preload())
    assert_blames_first_version_once(result)
    assert result.stdout.splitlines() == ["1 Err(201)", "2 Ok(20)", "3 Ok(30)", "4 Ok(40)"]


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "LATE_CHOICE"])
@pytest.mark.parametrize(
    ("choice", "buses"),
    [
        (None, "1 2 3"),
        ("2,0", "3 1"),
        ("GPU-c1", "2"),
        ("1,7,0", "2"),
        ("", "error 100"),
        ("nonsense", "error 100"),
        ("0,0", "error 101"),
    ],
)
def test_visible_devices(build, start_server, variable, choice, buses):
    server = start_server(env={"CULVERT_SIM_DEVICES": "3"})
    settings = {} if choice is None else {variable: choice}
    result = server.run(build.program("cases"), "list_buses_of_late_choice", env=settings)
    assert (result.returncode, result.stdout.split()) == (0, buses.split()), result.stderr


def test_features_that_cannot_cross_are_masked(build, server):
    command = build.program("cases"), "ask_for_what_cannot_be_honoured"
    assert build.run_on_simulator(*command).stdout.split() == ["1", "1"]
    assert server.run(*command).stdout.split() == ["0", "0"]


def test_an_unsupported_call_is_named_once(build, server):
    result = server.run(build.program("cases"), "call_what_cannot_be_forwarded")
    assert result.returncode == 0, result.stderr
    (line,) = result.stderr.splitlines()
    assert "cuGraphicsUnregisterResource" in line


def test_the_example_runs_with_a_private_server(build):
    result = build.run(build.culvert, "run", "--sim", "--", build.root / "examples/saxpy")
    assert result.returncode == 0, result.stderr
    assert f"library: {build.client_dir}/libcuda.so" in result.stdout
    assert "1048576 of 1048576 results are right" in result.stdout
