"""`culvert run --config` with AvA's guest.conf."""

import sys
from pathlib import Path

import pytest
from access import network_address, new_token

TOKEN = f"culvert1-{'1' * 64}-{'2' * 64}"
SHOW = "sh", "-c", "echo $CULVERT_SERVER $CULVERT_MEMORY"
USUAL = """channel = "TCP";
connect_timeout = 2000L; # ms
manager_address = "gpu-1.invalid:3333";
gpu_memory = [2048L, 512LL];
instance_type = "large";
"""


@pytest.fixture
def run(build, tmp_path):
    def with_file(text, *words, token=""):
        config = tmp_path / "guest.conf"
        config.write_text(text)
        env = {"CULVERT_TOKEN": token, "CULVERT_SERVER": "unix:/overruled"}
        return build.run(build.culvert, "run", "--config", config, *words, env=env)

    return with_file


@pytest.mark.parametrize(
    "text, token, meaning",
    [
        (USUAL, TOKEN, "tls://gpu-1.invalid:3333 2560MiB"),
        (USUAL, "", "tcp://gpu-1.invalid:3333 2560MiB"),
        ("\ufeff" + USUAL.upper().replace("\n", "\r\n"), "", "tcp://gpu-1.invalid:3333 2560MiB"),
        (USUAL.replace("TCP", "VSOCK"), TOKEN, "vsock:2:3333 2560MiB"),
        (USUAL.replace("TCP", "SHM"), TOKEN, "vsock:2:3333 2560MiB"),
        ("gpu_memory = []; # the rest is left out", TOKEN, "tls://127.0.0.1:3334"),
        ('/* a */ manager_address: "[::1]:9" gpu_memory = 64', "", "tcp://[::1]:9 64MiB"),
    ],
    ids=["token", "no-token", "windows", "vsock", "shm", "defaults", "terse"],
)
def test_meaning(run, text, token, meaning):
    result = run(text, *SHOW, token=token)
    assert (result.stdout, result.stderr) == (meaning + "\n", "")


def test_options_come_first(run):
    result = run(USUAL.replace("TCP", "SHM"), "--server=unix:/a", "--memory=1g", *SHOW)
    assert result.stdout == "unix:/a 1g\n"


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("TCP", "UDP", "the channel 'UDP' is unknown"),
        ('"TCP"', "TCP", "line 1: syntax error"),
        ('"TCP"', "1", "line 1: channel is no string"),
        (":3333", "", "manager_address 'gpu-1.invalid'"),
        ("512LL", "-1L", "line 4: gpu_memory needs whole megabytes"),
        ("512LL", "8589934592L", "line 4: gpu_memory needs whole megabytes"),
        ("[2048L, 512LL]", '["2g"]', "line 4: gpu_memory needs whole megabytes"),
    ],
)
def test_flaw_is_named(run, old, new, cause):
    result = run(USUAL.replace(old, new), *SHOW)
    assert (result.returncode, result.stdout) == (2, "")
    assert "guest.conf" in result.stderr and cause in result.stderr


def test_program_runs_over_tls_within_its_memory(build, run, start_server, short_path):
    token = new_token(build, short_path)
    server = start_server("--state", str(short_path), "--listen=tls://127.0.0.1:0")
    port = network_address(server).rpartition(":")[2]
    client = f"import sys; sys.path.insert(0, '{Path(__file__).parent}'); import quota_client as q"
    steps = f"{client}; print(q.start(), q.allocate(2500), q.allocate(100))"
    preload = [f"{name}={value}" for name, value in build.preload().items()]
    text = USUAL.replace("gpu-1.invalid:3333", f"0.0.0.0:{port}")
    result = run(text, "env", *preload, sys.executable, "-c", steps, token=token)
    assert result.stdout == "0 0 2\n" and "quota of 2560 MiB" in result.stderr
