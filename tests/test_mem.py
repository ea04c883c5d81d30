"""libculvert-mem: the C tests of mem/*.c, each in its own process, and how it is packaged."""

import re
import shlex
import subprocess
import sys

import pytest
from harness import ROOT, assert_passes_silently
from installations import MEM_EXAMPLE_OUTPUT

SEEDS = {"TEST": [0], "PROPERTY": [1, 2]}
LINKAGES = ["static", "shared"]  # of both the runtime and libculvert-mem
MODES = ["bistro", "reloc"]

WITHOUT_DRIVER = """
import ctypes, sys
mem, info = ctypes.CDLL(sys.argv[1]), (ctypes.c_int * 32)(9, 9)
mem.culvert_mem_error.restype = ctypes.c_char_p
print(mem.culvert_mem_init(), mem.culvert_mem_query(info, info), *info[:2],
      mem.culvert_mem_ipc_export(info, info), mem.culvert_mem_error().decode())
"""


def cases_in(*files):
    for file in files:
        source = (ROOT / "tests/mem" / file).read_text()
        for kind, name in re.findall(r"^(TEST|PROPERTY)\((\w+)\)", source, re.M):
            is_concurrent = "threads" in name or kind == "PROPERTY" or name == "runtime_memory"
            marks = [pytest.mark.concurrent] if is_concurrent else []
            for seed in SEEDS[kind]:
                yield pytest.param((name, seed), marks=marks, id=f"{name}-{seed}")


def settings_for(mode):
    return {"CULVERT_MEM_CACHE": "yes", "CULVERT_MEM_HOOKS": mode, "CULVERT_TEST_HOOKS": mode}


@pytest.mark.parametrize("linkage", LINKAGES)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", list(cases_in("events.c", "registrations.c", "ipc.c")))
def test_on_a_plain_driver(build, case, mode, linkage):
    program = build.program(f"mem-tests-{linkage}")
    assert_passes_silently(build.run_on_simulator(program, *case, env=settings_for(mode)))


@pytest.mark.parametrize("case", list(cases_in("events.c", "registrations.c", "ipc.c")))
def test_through_culvert(build, server, case):
    settings = {"CULVERT_MEM_CACHE": "yes", "CULVERT_TEST_HOOKS": "culvert"}
    assert_passes_silently(server.run(build.program("mem-tests-static"), *case, env=settings))


@pytest.mark.concurrent
@pytest.mark.parametrize("linkage", LINKAGES)
@pytest.mark.parametrize("case", list(cases_in("installation.c")))
def test_installation(build, case, linkage):
    assert_passes_silently(build.run_on_simulator(build.program(f"mem-tests-{linkage}"), *case))


@pytest.mark.parametrize("case", list(cases_in("patching.c")))
def test_patching(build, case):
    assert_passes_silently(build.run(build.program("mem-patching"), *case))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["functions_found_at_run_time", "runtime_memory"])
def test_driver_that_gives_unexported_addresses(build, name, mode):
    settings = {**settings_for(mode), "LD_LIBRARY_PATH": str(build.program("other-addresses"))}
    assert_passes_silently(build.run(build.program("mem-tests-static"), name, 0, env=settings))


def test_reloc_needs_no_new_code_with_an_older_layout(build):
    driver = {"LD_LIBRARY_PATH": str(build.program("other-addresses"))}
    command = build.program("mem-tests-static"), "next_mode_is_tried", 0
    assert_passes_silently(build.run(*command, env=driver))


def test_without_a_driver_all_memory_is_the_hosts(build, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # hides any real one
    settings = {"LD_LIBRARY_PATH": str(tmp_path), **build.preload()}
    library = build.root / "lib/libculvert-mem.so"
    result = build.run(sys.executable, "-c", WITHOUT_DRIVER, library, env=settings)
    assert_passes_silently(result)
    assert result.stdout.startswith("0 0 0 -1 4 there is no CUDA driver (")


def test_runtime_and_driver_hooks_report_a_call_once(build):
    settings = {**settings_for("reloc"), "CULVERT_MEM_RUNTIME_HOOKS": "yes"}
    program = build.program("mem-tests-shared")
    assert_passes_silently(build.run_on_simulator(program, "runtime_memory", 0, env=settings))


@pytest.mark.concurrent
def test_already_mapped_is_retried(build):
    fault = {"CULVERT_SIM_FAIL": "cuIpcOpenMemHandle_v2:1:208"}
    command = build.program("mem-tests-static"), "threads_open_one_handle_once", 0
    assert_passes_silently(build.run_on_simulator(*command, env=fault))


@pytest.mark.parametrize("library", ["libculvert-mem.a", "libculvert-mem.so"])
def test_only_the_declared_symbols_are_global(build, library):
    header = (ROOT / "include/culvert/mem.h").read_text()
    declared = set(re.findall(r"\b(culvert_mem_\w+)\(", header)) - {"culvert_mem_listener"}
    table = "--dynamic" if library.endswith(".so") else "--extern-only"
    listing = build.run("nm", "--defined-only", table, build.root / "lib" / library).stdout
    assert set(re.findall(r"^\w+ [^A] (\w+)", listing, re.M)) == declared


@pytest.mark.parametrize("linkage", LINKAGES)
def test_example_builds_with_pkg_config(build, linkage, tmp_path):
    query = ["pkg-config", "--cflags", "--libs", build.root / "lib/pkgconfig/culvert-mem.pc"]
    flags = subprocess.check_output(query + ["--static"] * (linkage == "static"), text=True)
    if linkage == "static":
        flags = flags.replace("-lculvert-mem", "-l:libculvert-mem.a")
    if build.sanitizers:
        flags += f" -fsanitize={build.sanitizers}"
    example = tmp_path / "mem"
    driver = [f"-I{build.cached('CUDA_INCLUDE_DIR')}", f"-L{build.sim_dir}", "-lcuda"]
    compiler = [build.cached("CMAKE_C_COMPILER"), "-std=c99", "-Wall", "-Wextra", "-o", example]
    source = ROOT / "examples/mem.c"
    assert_passes_silently(build.run(*compiler, source, *shlex.split(flags), *driver))
    result = build.run(example, env={"LD_LIBRARY_PATH": f"{build.sim_dir}:{build.root}/lib"})
    assert (result.returncode, result.stdout, result.stderr) == (0, MEM_EXAMPLE_OUTPUT, "")
