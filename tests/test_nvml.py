"""NVML through its library, its worker and the simulator. The clients are in nvml_client.py."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import finish, wait_until

CLIENT = [sys.executable, "-W", "ignore", Path(__file__).with_name("nvml_client.py")]
NEW_PID_NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc"]


@pytest.fixture
def two_gpus(start_server):
    return start_server(env={"CULVERT_SIM_DEVICES": "2"})


def run_case(server, *arguments, prefix=(), **env):
    result = server.run(*prefix, *CLIENT, *arguments, env=server.build.preload() | env)
    assert result.returncode == 0, result.stderr
    return result


def start_case(server, case):
    process = server.start(*CLIENT, case, env=server.build.preload())
    assert process.stdout.readline() == "ready\n", finish(process).stderr
    return process


def test_exports_the_header_and_needs_only_libc(build):
    library = build.client_dir / "libnvidia-ml.so"
    header = Path(build.cached("NVML_INCLUDE_DIR"), "nvml.h").read_text()
    declared = set(re.findall(r"DECLDIR\s+(nvml\w+)\s*\(", header))
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    exported = set(re.findall(r" T (\w+)", symbols))
    assert len(declared) > 300
    assert declared - exported == set()
    assert {name for name in exported if name not in header} == {"nvmlInternalGetExportTable"}
    dynamic = subprocess.check_output(["readelf", "-d", library], text=True)
    assert "soname: [libnvidia-ml.so.1]" in dynamic
    needed = re.findall(r"library: \[(?!lib\w+san\.)(.*)\]", dynamic)
    assert set(needed) - {"ld-linux-x86-64.so.2"} == {"libc.so.6"}


@pytest.mark.parametrize(
    "case",
    [
        "counts_initialisations",
        "writes_text_up_to_its_end",
        "rejects_bad_arguments",
        "sizes_structs_by_their_version",
        "keeps_to_old_layouts",
        "carries_lists",
        "waits_for_events_without_blocking_others",
        "pins_the_calling_thread",
        "survives_threads_and_forks",
        "answers_nvidia_smi",
    ],
)
def test_client(two_gpus, case):
    said = run_case(two_gpus, case).stderr
    assert "may have 2 GiB" in said if case == "rejects_bad_arguments" else said == ""
    wait_until(lambda: not two_gpus.workers(), "the workers have ended")
    assert "killed" not in two_gpus.log()


def test_refusals_are_named_once(server):
    refused = re.findall(r"warn: (\w+) is refused", run_case(server, "refusals").stderr)
    assert refused == ["nvmlDeviceSetPowerManagementLimit", "nvmlGpmSampleAlloc"]


def test_unknown_tables_and_slots_are_named(server):
    log = run_case(server, "unknown_slots", CULVERT_LOG="debug").stderr
    assert "slot 300 " in log
    assert bytes(range(16)).hex().upper() in log


@pytest.mark.parametrize("visible", ["2,0", "GPU-c2,GPU-c0", "2,0,nonsense,1"])
def test_shows_the_devices_that_cuda_does(start_server, visible):
    server = start_server(env={"CULVERT_SIM_DEVICES": "3", "CUDA_VISIBLE_DEVICES": visible})
    hidden = "GPU-c163756c-7665-7274-2073-696d20677075"
    assert run_case(server, "offered_devices", hidden).stdout == "GPU-c2\nGPU-c0\n"


def test_server_may_offer_no_device(start_server):
    server = start_server(env={"CUDA_VISIBLE_DEVICES": ""})
    assert run_case(server, "device_count").stdout == "0\n"


def test_clients_own_choice_of_devices_is_ignored_as_natively(two_gpus):
    assert run_case(two_gpus, "device_count", CUDA_VISIBLE_DEVICES="1").stdout == "2\n"


def test_lists_clients_in_place_of_their_workers(server):
    neighbour = start_case(server, "holds_the_gpu")
    assert run_case(server, "processes", neighbour.pid).stderr == ""


def test_container_sees_only_its_own_processes(server):
    if server.build.run(*NEW_PID_NAMESPACE, "true").returncode:
        pytest.skip("this user cannot make a pid namespace")
    start_case(server, "holds_the_gpu")
    assert run_case(server, "processes", prefix=NEW_PID_NAMESPACE).stderr == ""


def test_lost_worker_fails_one_call(server):
    client = start_case(server, "loses_its_worker")
    (worker,) = server.workers()
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: not server.workers(), "the worker has ended")
    result = finish(client)
    assert result.stdout == "15 0 70000\n"
    assert "the worker has ended" in result.stderr


def test_no_server_is_explained(server, short_path):
    env = server.build.preload() | {"CULVERT_SERVER": f"unix:{short_path}/none"}
    result = server.run(*CLIENT, "device_count", env=env)
    assert result.returncode == 9  # NVML_ERROR_DRIVER_NOT_LOADED
    assert re.fullmatch(rf".*unix:{short_path}/none.*culvert serve.*\n", result.stderr)


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="nvidia-smi is not installed")
def test_nvidia_smi(two_gpus):
    def smi(*options):
        result = two_gpus.run("nvidia-smi", *options, env=two_gpus.build.preload())
        assert result.returncode == 0, result
        return result.stdout

    holder = start_case(two_gpus, "holds_the_gpu")
    assert "GPU 1: culvert simulated GPU (UUID: GPU-c1" in smi("-L")
    assert smi("--query-gpu=memory.total", "--format=csv,noheader") == "16384 MiB\n" * 2
    assert re.search(rf" {holder.pid} +C .*python", smi())
