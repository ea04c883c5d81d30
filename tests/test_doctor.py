"""`culvert doctor`."""

import re
import shutil
import signal
from pathlib import Path

import pytest
from relay import Relay
from tls_server import TlsServer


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
    assert found["profilers"] == "ok"
    assert "simulated" in result.stdout


def test_checks_the_server_that_a_program_would_use(build, start_server):
    server = start_server(env={"CULVERT_SIM_DEVICES": "3"})
    result = server.run(build.culvert, "doctor")
    assert result.returncode == 0, result.stdout
    assert server.address in result.stdout
    assert result.stdout.count("3 devices") == 2
    assert not {"token", "latency"} & verdicts(result).keys()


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


@pytest.fixture
def remote(build, short_path):
    with TlsServer(build, short_path) as server:
        yield server


def doctor_of(server, **how):
    return server.build.run(server.build.culvert, "doctor", env=server.client_environment(**how))


def test_measures_a_slow_link_and_says_what_it_costs(build, remote):
    with Relay(build, remote.endpoint, "--rtt", 8, "--mbit", 80) as relay:
        result = doctor_of(remote, endpoint=relay.address)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    found = verdicts(result)
    assert {found[check] for check in ("token", "encryption", "server", "kernel", "NVML")} == {"ok"}
    assert found["latency"] == found["bandwidth"] == "warning"
    assert not {"memlock", "system"} & found.keys()
    assert remote.token.split("-")[1] not in result.stdout

    def figures(pattern):
        return [float(figure) for figure in re.search(pattern, result.stdout).groups()]

    round_trip, token = figures(r"(?s)(\S+) ms for a round trip.*twice, takes up to (\S+) ms")
    assert round_trip >= 8 and token == pytest.approx(2 * round_trip, rel=0.02)
    up, down = figures(r"(\S+) MB/s to the GPU and (\S+) MB/s back")
    assert max(up, down) < 12  # so the bytes were neither compressed nor left out
    assert figures(r"16 MiB takes at least (\S+) s") == [pytest.approx(16.78 / up, rel=0.02)]


def test_measures_the_link_behind_a_local_address(build, remote, short_path):
    local, upstream = f"unix:{short_path}/near", f"tls://{remote.endpoint}"
    serve = [build.culvert, "serve", "--listen", local, "--upstream", upstream]
    with build.start(*serve, env={"CULVERT_TOKEN": remote.token}) as near:
        try:
            assert local in near.stdout.readline()
            result = build.run(build.culvert, "doctor", "--server", local)
        finally:
            near.send_signal(signal.SIGINT)
    assert result.returncode == 0, result.stdout
    assert {"latency", "bandwidth"} <= verdicts(result).keys()


@pytest.mark.parametrize(
    "token, cause, remedy",
    [("", "it needs a token", "culvert token create"), ("culvert1-ab", "not one whole", "copy it")],
)
def test_unusable_token(remote, token, cause, remedy):
    found = failure(doctor_of(remote, token=token))
    assert found[0] == "token" and cause in found[1] and remedy in found[2]


def test_revoked_token(remote):
    remote.tokens("revoke", "tenant")
    check, cause, remedy = failure(doctor_of(remote))
    assert check == "server" and "revoked" in cause and "a new one" in remedy


def test_remote_server_that_refuses_connections(build, remote):
    with Relay(build, remote.endpoint) as relay:
        relay.command("refuse 1000")
        check, cause, remedy = failure(doctor_of(remote, endpoint=relay.address))
    assert check == "server" and f"{relay.address}: Connection refused" in cause
    assert "--listen" in remedy
