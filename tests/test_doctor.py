"""`culvert doctor`."""

import re
import shutil
from pathlib import Path

import pytest


def verdicts(result):
    return {
        check: verdict
        for verdict, check in re.findall(r"^(ok|warning|FAILED) +(.+?)  ", result.stdout, re.M)
    }


def failure(result):
    """The first failure, which must come with a remedy, as (check, cause, remedy)."""
    assert result.returncode == 1
    return re.search(r"^FAILED +(.+?)  +(.+)\n +remedy: (.+)", result.stdout, re.M).groups()


def test_passes_on_the_simulator(build):
    result = build.run(build.culvert, "doctor", "--sim")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    found = verdicts(result)
    assert {"cgroup", "memlock", "system"} <= found.keys()
    for check in "files", "shared memory", "server", "CUDA", "kernel", "pinned memory", "NVML":
        assert found[check] == "ok"
    assert "simulated" in result.stdout


def test_checks_the_server_that_a_program_would_use(build, start_server):
    server = start_server(env={"CULVERT_SIM_DEVICES": "3"})
    result = server.run(build.culvert, "doctor")
    assert result.returncode == 0, result.stdout
    assert server.address in result.stdout
    assert result.stdout.count("3 devices") == 2


def test_no_server(build, short_path):
    result = build.run(build.culvert, "doctor", "--server", f"unix:{short_path}/a\nok")
    check, cause, remedy = failure(result)
    assert check == "server"
    assert rf"{short_path}/a\x0aok: No such file" in cause
    assert "culvert serve" in remedy
    assert "kernel" not in verdicts(result)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
def test_own_library_is_not_taken_for_a_driver(build):
    result = build.run(build.culvert, "doctor", env={"LD_LIBRARY_PATH": str(build.client_dir)})
    check, _, remedy = failure(result)
    assert check == "driver"
    assert "--sim" in remedy
    assert result.stderr == ""


def test_no_visible_device(build):
    result = build.run(build.culvert, "doctor", "--sim", env={"CUDA_VISIBLE_DEVICES": ""})
    check, cause, remedy = failure(result)
    assert (check, "NO_DEVICE" in cause) == ("CUDA", True)
    assert "CUDA_VISIBLE_DEVICES" in remedy


def test_file_size_limit(build, server):
    result = server.run("prlimit", f"--fsize={16 << 20}", build.culvert, "doctor")
    check, cause, remedy = failure(result)
    assert (check, cause) == ("shared memory", "files are limited to 16.0 MiB")
    assert "ulimit -f" in remedy


def test_incomplete_installation(build, tmp_path):
    shutil.copytree(build.root / "bin", tmp_path / "bin")
    check, cause, _ = failure(build.run(tmp_path / "bin/culvert", "doctor", "--sim"))
    assert check == "files"
    assert str(tmp_path / "lib/culvert/libcuda.so.1") in cause
