"""The command line, and what `culvert run` gives a program."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PATIENCE, finish, wait_until

NO_SERVER = ["--server", "unix:/no/server"]  # for programs that make no CUDA call
PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"
COUNT_DEVICES = """
import ctypes
def count_devices():
    cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
    print(count.value, flush=True)
"""

without_gpu = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")


def python_with_cuda(build, code):
    """A command for `culvert run`. Only the program itself is given the sanitizer's runtime."""
    preload = [f"{name}={value}" for name, value in build.preload().items()]
    return ["env", *preload, sys.executable, "-c", COUNT_DEVICES + code]


def environment_under(build, *options, env=None, culvert=None):
    command = [culvert or build.culvert, "run", *options, "--", sys.executable, "-c"]
    result = build.run(*command, PRINT_ENVIRONMENT, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_help_lists_commands_and_settings(build):
    text = build.run(build.culvert, "--help").stdout
    for command in "run", "serve", "token", "doctor", "bench":
        assert f"\n  {command} [" in text
        own = build.run(build.culvert, command, "--help")
        assert own.returncode == 0
        assert own.stdout.startswith(f"Usage: culvert {command} ")
    assert "CULVERT_SERVER=ADDR" in text


def test_version(build):
    version = build.cached("CMAKE_PROJECT_VERSION")
    assert build.run(build.culvert, "--version").stdout.startswith(f"culvert {version} ")


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "no command"),
        (["runn"], "unknown command 'runn'"),
        (["run"], "no program"),
        (["run", "--simm", "true"], "unknown option '--simm'"),
        (["run", "--sim=yes", "true"], "--sim takes no value"),
        (["run", "--server", "--", "true"], "--server needs a value"),
        (["run", "--trace"], "--trace needs a value"),
        (["run", "--server", "/tmp/socket", "true"], "unix:PATH"),
        (["run", "--server", "unix:/" + "x" * 200, "true"], "107 bytes"),
        (["run", "--sim", *NO_SERVER, "true"], "cannot go with --server"),
        (["serve", "--warm", "-1"], "whole number from 0 to"),
        (["serve", "--warm=4x"], "whole number"),
        (["serve", "--warm", "9" * 30], "whole number"),
        (["serve", "unix:/tmp/socket"], "unexpected argument"),
        (["serve", "--grace", "2 weeks"], "duration such as"),
        (["serve", "--cache", "4 gigs"], "size such as"),
        (["serve", "--sim", "--upstream", "unix:/a"], "the other server has the workers"),
        (["serve", "--listen=unix:/a", "--upstream=unix:/a"], "own address"),
        (["run", "--server", "tls://localhost", "true"], "no port"),
        (["token", "create"], "`create NAME`"),
        (["token", "create", "../a"], "a tenant's name has"),
        (["bench", "--rounds", "0"], "whole number from 1 to"),
        (["a\nb\x1b[2J"], r"a\x0ab\x1b[2J"),
    ],
)
def test_mistake_gets_one_line(build, arguments, cause):
    result = build.run(build.culvert, *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "program, status",
    [
        (["sh", "-c", "exit 42"], 42),
        (["sh", "-c", "kill -USR1 $$"], -signal.SIGUSR1),
        (["no-such-program"], 127),
        (["/dev/null"], 126),
    ],
)
def test_run_passes_on_the_status_and_cleans_up(build, short_path, program, status):
    result = build.run(build.culvert, "run", "--sim", *program, env={"TMPDIR": str(short_path)})
    assert result.returncode == status
    assert not list(short_path.iterdir())


def test_program_keeps_its_arguments_and_inherits_nothing_else(build):
    script = 'printf "[%s]" "$@"; ls /proc/self/fd; grep Sig[BI] /proc/self/status; wait'
    program = ["sh", "-c", script, "sh", "--sim", "", "a b"]
    direct = build.run(*program)
    assert direct.stdout.startswith("[--sim][][a b]")
    assert build.run(build.culvert, "run", "--sim", "--", *program).stdout == direct.stdout


def test_program_finds_the_libraries(build):
    folder = str(build.client_dir)
    seen = environment_under(build, *NO_SERVER, env={"LD_LIBRARY_PATH": "/a", "LIBRARY_PATH": ""})
    assert seen["LD_LIBRARY_PATH"] == f"{folder}:/a"
    assert seen["LIBRARY_PATH"] == seen["TRITON_LIBCUDA_PATH"] == folder
    assert "CULVERT_STATS" not in seen


def test_nested_run_changes_nothing(build):
    job = {"CULVERT_JOB": "named"}
    once = environment_under(build, *NO_SERVER, env=job)
    twice = environment_under(build, *NO_SERVER, "--", build.culvert, "run", env=job)
    assert once == twice


def test_paths_are_made_absolute(build, short_path, monkeypatch):
    monkeypatch.chdir(short_path)
    Path("trace.json").write_text("an older, longer trace")
    seen = environment_under(build, "--stats", "--trace=trace.json", "--server=unix:gpu")
    assert seen["CULVERT_SERVER"] == f"unix:{Path.cwd()}/gpu"
    assert seen["CULVERT_TRACE"] == f"{Path.cwd()}/trace.json"
    assert seen["CULVERT_STATS"] == "1"
    assert Path("trace.json").read_text() == "[\n"


def test_unwritable_trace_stops_the_run(build):
    result = build.run(build.culvert, "run", *NO_SERVER, "--trace", "/no/folder/t", "echo", "ran")
    assert (result.returncode, result.stdout) == (125, "")
    assert "/no/folder/t" in result.stderr


def test_options_come_before_the_variable(build):
    named = {"CULVERT_SERVER": " unix:/named\n"}
    assert environment_under(build, env=named)["CULVERT_SERVER"] == "unix:/named"
    assert environment_under(build, *NO_SERVER, env=named)["CULVERT_SERVER"] == NO_SERVER[1]
    assert environment_under(build, "--sim", env=named)["CULVERT_SERVER"].endswith("/socket")


def test_installation_can_move_to_a_path_with_a_space(build, tmp_path):
    for part in "bin", "lib":
        shutil.copytree(build.root / part, tmp_path / "my tools" / part, symlinks=True)
    (tmp_path / "link").symlink_to(tmp_path / "my tools/bin/culvert")
    seen = environment_under(build, *NO_SERVER, culvert=tmp_path / "link")
    assert seen["TRITON_LIBCUDA_PATH"] == str(tmp_path / "my tools/lib/culvert")


def test_programs_can_link_with_the_libraries(build, tmp_path):
    source = tmp_path / "module.c"
    source.write_text("int cuInit(unsigned), nvmlInit_v2(); int f() { cuInit(nvmlInit_v2()); }")
    compiler = [build.cached("CMAKE_C_COMPILER"), "-shared", "-fPIC", "-Wl,-z,defs"]
    link = [*compiler, source, "-o", tmp_path / "module.so", "-lcuda", "-lnvidia-ml"]
    result = build.run(build.culvert, "run", *NO_SERVER, "--", *link)
    assert result.returncode == 0, result.stderr


@without_gpu
def test_device_node_exists_but_is_no_device(build):
    code = """
import os, pathlib
node = pathlib.Path("/dev/nvidiactl")
print(os.path.exists(node), node.is_char_device(), os.path.exists("/dev/nvidia0"))
print(os.stat("/dev/null").st_rdev == os.lstat("/dev/null").st_rdev != 0)
os.open(node, os.O_RDWR)
"""
    result = build.run(build.culvert, "run", *NO_SERVER, "--", sys.executable, "-c", code)
    assert result.stdout == "True False False\nTrue\n"
    assert "FileNotFoundError" in result.stderr


@without_gpu
@pytest.mark.parametrize(
    "own_options, launcher",
    [("", ["env", "ASAN_OPTIONS="]), ('char *__asan_default_options() { return ""; }', [])],
)
def test_address_sanitizer_still_works(build, tmp_path, own_options, launcher):
    source, program = tmp_path / "overflow.c", tmp_path / "overflow"
    source.write_text(
        f"#include <stdlib.h>\n{own_options} int main() {{ return *(int *)malloc(1); }}"
    )
    compiler = [build.cached("CMAKE_C_COMPILER"), "-w", "-fsanitize=address"]
    subprocess.run([*compiler, source, "-o", program], check=True)
    result = build.run(build.culvert, "run", *NO_SERVER, "--", *launcher, program)
    assert "heap-buffer-overflow" in result.stderr


def test_private_server_applies_visible_devices_once(build):
    settings = {"CULVERT_SIM_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "2,1"}
    program = python_with_cuda(build, "count_devices()")
    result = build.run(build.culvert, "run", "--sim", "--", *program, env=settings)
    assert (result.stdout, result.stderr) == ("2\n", "")


@without_gpu
def test_simulator_is_never_chosen_unasked(build):
    result = build.run(build.culvert, "run", "--", *python_with_cuda(build, "count_devices()"))
    assert (result.returncode, result.stdout) == (1, "")
    assert "culvert: error:" in result.stderr


def test_private_server_outlasts_ctrl_c(build):
    code = """
import time
try:
    print("waiting", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.3)
    count_devices()
"""
    process = build.start(build.culvert, "run", "--sim", "--", *python_with_cuda(build, code))
    assert process.stdout.readline() == "waiting\n"
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process).stdout == "1\n"


def test_private_server_is_removed_after_a_kill(build, short_path):
    program = python_with_cuda(build, "count_devices(); input()")
    process = build.start(build.culvert, "run", "--sim", *program, env={"TMPDIR": str(short_path)})
    assert process.stdout.readline() == "1\n"
    assert list(short_path.glob("*/socket"))
    process.kill()
    finish(process)
    assert not list(short_path.iterdir())


def test_private_server_stays_for_a_daemon(build, short_path):
    code = """
import os, time
if not os.fork():
    os.setsid()
    os.closerange(2, 1024)
    input()
    time.sleep(0.3)
    count_devices()
"""
    program = python_with_cuda(build, code)
    process = build.start(build.culvert, "run", "--sim", *program, env={"TMPDIR": str(short_path)})
    assert process.wait(PATIENCE) == 0
    assert process.stderr.read() == ""  # the server does not hold it open
    process.stdin.write("\n")
    assert finish(process).stdout == "1\n"
    wait_until(lambda: not list(short_path.iterdir()), "the server has removed itself")
