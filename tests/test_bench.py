"""`culvert bench`, and the scripts that compare workloads."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT
from relay import Relay
from tls_server import TlsServer

QUICK = ["--rounds", "1", "--size", "2"]
COMPARE = [sys.executable, ROOT / "bench/compare.py"]
REMOTE = [sys.executable, ROOT / "bench/remote.py", "--serve-options=--sim", "--link-seconds=0.05"]

# Prints 10, 20, 30... times FACTOR in successive runs, and notes their order.
WORKLOAD = """
import os, pathlib
factor, log = os.environ.get("FACTOR", "1"), pathlib.Path(__file__).with_suffix(".log")
with log.open("a") as file:
    file.write(factor)
print("chatter")
print("metric step", 10 * log.read_text().count(factor) * int(factor), "ms")
"""


def test_json_sets_culvert_beside_the_driver(build):
    result = build.run(build.culvert, "bench", "--sim", "--json", *QUICK)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert report["device"] == report["native_device"] == "culvert simulated GPU"
    assert report["copy_bytes"] == 2 << 20
    assert {"launch_and_sync", "pageable_from_device"} <= report["metrics"].keys()
    for metric in report["metrics"].values():
        ratio = metric["culvert"] / metric["native"]
        of_times = 1 / ratio if metric["unit"] == "GB/s" else ratio
        assert metric["time_ratio"] == pytest.approx(of_times, rel=0.01)


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")
def test_table_without_a_local_gpu(build, server):
    result = server.run(build.culvert, "bench", *QUICK)
    assert (result.returncode, result.stderr) == (0, "")
    assert "native:  not measured: " in result.stdout
    (row,) = [line for line in result.stdout.splitlines() if line.startswith("launch, sustained")]
    unit, value = row.split()[2:]
    assert unit == "us" and float(value) > 0


def test_failure_prints_no_figures(build, short_path):
    result = build.run(build.culvert, "bench", "--server", f"unix:{short_path}/none", *QUICK)
    assert (result.returncode, result.stdout) == (1, "")
    assert "culvert doctor" in result.stderr


def test_copies_are_sized_for_a_slow_link(build, short_path):
    with (
        TlsServer(build, short_path) as server,
        Relay(build, server.endpoint, "--rtt", 2, "--mbit", 200) as relay,
    ):
        settings = server.client_environment(relay.address)
        result = build.run(build.culvert, "bench", "--json", "--rounds", 1, env=settings)
    assert (result.returncode, result.stderr) == (0, "")
    report = json.loads(result.stdout)
    assert report["copy_bytes"] <= 4 << 20
    assert report["metrics"]["copy_4_bytes_from_device"]["culvert"] >= 2000
    for metric in report["metrics"].values():
        assert metric["unit"] != "GB/s" or metric["culvert"] < 0.03  # nothing was compressed


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "work.py"
    path.write_text(WORKLOAD)
    return path


def test_compare_alternates_and_takes_medians(build, workload):
    result = build.run(*COMPARE, "--json", "--through", "slow=env FACTOR=2", workload)
    assert result.returncode == 0, result.stderr
    assert workload.with_suffix(".log").read_text() == "122112"
    ways = json.loads(result.stdout)[str(workload)]["metrics"]["step"]["ways"]
    assert ways["native"] == {"median": 20, "spread": 1, "ratio": None, "samples": [10, 20, 30]}
    assert (ways["slow"]["median"], ways["slow"]["ratio"]) == (40, 2)


@pytest.mark.parametrize(
    "prefix, cause",
    [
        ("false", "exit status 1"),
        ("true", "it printed no line"),
        ("no-such-program", "cannot run no-such-program"),
        ("sh -c 'echo metric step nan ms'", "the value is not a number"),
    ],
)
def test_compare_reports_a_failure_beside_the_rest(build, workload, prefix, cause):
    result = build.run(*COMPARE, "--through", prefix, workload)
    assert result.returncode == 1
    assert f"culvert FAILED: {cause}" in result.stdout
    assert "20 (100%)" in result.stdout


def test_compare_ends_a_run_that_hangs(build, workload):
    options = ["--no-native", "--timeout", "0.2", "--through", "sh -c 'sleep 600'"]
    assert "no end after 0.2 s" in build.run(*COMPARE, *options, workload).stdout


def test_compare_names_its_workloads(build):
    result = build.run(*COMPARE, "decod")
    assert result.returncode == 2
    assert "copies, decode, engine_start, generate, rl_loop, scaling, train_step" in result.stderr


def test_scaling_workload_runs_on_the_simulator(build, server, tmp_path):
    if build.sanitizers:
        pytest.skip("a sanitizer's own memory would be measured")
    program, nvcc = tmp_path / "scaling", Path(build.cached("NVCC"))
    source = ROOT / "bench/workloads/scaling.cu"
    compiled = build.run(nvcc, f"-L{nvcc.parent.parent / 'lib'}", "-o", program, source)
    assert compiled.returncode == 0, compiled.stderr
    result = server.run(program, 100_000, 1000)
    assert result.returncode == 0, result.stderr
    metrics = {
        name: float(value) for _, name, value, _ in map(str.split, result.stdout.splitlines())
    }
    assert metrics["resident_growth"] < 4
    assert {"worker_resident_growth", "launch_among_100", "copy_slowdown"} <= metrics.keys()
    assert {"mixed_launch_among_1000", "mixed_copy_slowdown"} <= metrics.keys()


def test_copies_workload_rates_both_kinds_of_memory_both_ways(build, server):
    result = server.run(sys.executable, ROOT / "bench/workloads/copies.py", 2, env=build.preload())
    assert (result.returncode, result.stderr) == (0, "")
    rates = {name: float(rate) for _, name, rate, _ in map(str.split, result.stdout.splitlines())}
    ways = "to_device", "from_device"
    assert rates.keys() == {f"{kind}_{way}" for kind in ("pinned", "pageable") for way in ways}
    assert min(rates.values()) > 0


def test_remote_runs_a_copied_build_through_each_delay(build, tmp_path):
    copy, workload = tmp_path / "copy", tmp_path / "work"
    for folder in "bin", "lib", "libexec", "bench":
        shutil.copytree(build.root / folder, copy / folder, symlinks=True)
    workload.write_text(f"""#!/bin/sh -e
        [ -z "$CULVERT_SERVER" ] || {build.program("chain")} 1 1
        echo metric step ${{STEP:-10}} ms
    """)
    workload.chmod(0o755)
    options = ["--build", copy, "--rtt", "0,1", "--rounds", 1, "--client-prefix", "env STEP=12"]
    result = build.run(*REMOTE, *options, workload)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    heading, round_trips, _, _, step, added = (
        row[44:].split() for row in result.stdout.splitlines()
    )
    assert heading == ["native", "loopback", "1ms"]
    assert step == ["10", "12", "x1.20", "12", "x1.20"]
    assert float(round_trips[2]) >= 1
    assert float(added[2]) == pytest.approx(2 / float(round_trips[2]), abs=0.01)


def test_remote_names_a_server_that_does_not_start(build, workload):
    result = build.run(*REMOTE, "--build", build.root, "--serve-options=--nonsense", workload)
    assert (result.returncode, result.stdout) == (1, "")
    assert "did not start" in result.stderr and "--nonsense" in result.stderr


SUITE = """
import os, pytest
IS_FORWARDED = "CULVERT_SERVER" in os.environ
def test_alike(): pass
def test_broken(): assert False
def test_worse(): assert not IS_FORWARDED, "wrong sum"
def test_managed():
    if IS_FORWARDED: pytest.skip("needs concurrent managed access")
"""


def test_suites_lists_what_passes_only_natively(build, tmp_path):
    if build.sanitizers:
        pytest.skip("it runs no code of culvert's that a sanitizer could check")
    (tmp_path / "nvml").mkdir()
    (tmp_path / "nvml/test_power.py").write_text(f"open('{tmp_path}/ran', 'w')")
    (tmp_path / "test_some.py").write_text(SUITE)
    options = "--sim", "--build", build.root, "--pytest", f"{sys.executable} -m pytest"
    options += "--jobs", "2", "--logs", tmp_path / "logs"
    result = build.run(sys.executable, ROOT / "bench/suites.py", *options, tmp_path)
    new, known, summary = result.stdout.splitlines()
    assert new.startswith("NEW") and "test_worse failure" in new and "wrong sum" in new
    assert known.startswith("known") and "test_managed skipped" in known
    assert (result.returncode, summary) == (1, "1 of 3 pass through culvert; 1 unexplained")
    assert not (tmp_path / "ran").exists()
    assert "wrong sum" in next((tmp_path / "logs").glob("*.test_some.through")).read_text()
