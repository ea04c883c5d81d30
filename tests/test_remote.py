"""Runs the cases of programs/*.cu over TLS, and checks what only a remote worker brings."""

import os
import re
import signal

import pytest
from family import Family, role_of
from harness import MODES, assert_passes_silently, children_of, finish, wait_until
from test_programs import TWO_DEVICES, cases_in
from tls_server import TlsServer

DIFFERENT = {"two_gibibytes_can_be_pinned"}
MEMORY_FILES = (
    "captures.cu",
    "coherence.cu",
    "flags.cu",
    "registered.cu",
    "graphs.cu",
    "variables.cu",
)


def alike(*patterns):
    return [case for case in cases_in(*patterns) if case.values[0] not in DIFFERENT]


@pytest.fixture
def remote(build, short_path):
    with TlsServer(build, short_path, env=TWO_DEVICES) as server:
        yield server


def run_case(server, case, settings=None):
    build = server.build
    return build.run(
        build.program("cases"), case, env=server.client_environment() | (settings or {})
    )


@pytest.mark.parametrize("case", alike("*.cu"))
def test_over_tls(remote, case):
    assert_passes_silently(run_case(remote, case))


@pytest.mark.parametrize(
    "settings", [MODES["sync"], {"CULVERT_MIRROR": "strict"}], ids=["sync", "strict"]
)
@pytest.mark.parametrize("case", alike(*MEMORY_FILES))
def test_host_memory_in_other_modes(remote, case, settings):
    assert_passes_silently(run_case(remote, case, settings | {"CULVERT_TEST_SEEDS": "1"}))


def test_a_descriptor_leads_another_remote_client_to_the_memory_while_that_lasts(remote):
    assert_passes_silently(run_case(remote, "pass_a_descriptor_to_a_child"))


def figures(server, case):
    result = run_case(server, case, {"CULVERT_STATS": "1"})
    assert result.returncode == 0, result.stderr
    return result.stderr


def module_bytes(server):
    report = figures(server, "fills_write_their_own_width")
    return tuple(map(int, re.search(r"(\d+) of (\d+) module bytes", report).groups()))


def test_modules_cross_once_for_each_tenant(remote):
    sent, offered = module_bytes(remote)
    assert sent == offered > 0
    assert module_bytes(remote) == (0, offered)
    remote.token = remote.tokens("create", "another")
    assert module_bytes(remote) == (offered, offered)


def test_a_damaged_cache_is_mended(remote, short_path):
    _, offered = module_bytes(remote)
    for image in short_path.glob("state/**/*.v1"):
        size = image.stat().st_size
        image.unlink()
        image.write_bytes(bytes(size))
    assert module_bytes(remote) == (offered, offered)
    assert module_bytes(remote) == (0, offered)


def test_the_cache_keeps_to_its_limit(build, short_path):
    with TlsServer(build, short_path, "--cache", "8k") as server:
        assert module_bytes(server)[0] > 0
        figures(server, "a_download_arrives_unasked_and_may_be_answered")
    assert 0 < sum(f.stat().st_size for f in short_path.glob("state/**/*.v1")) <= 8 << 10


@pytest.mark.concurrent
def test_a_fence_never_overtakes_its_download(remote):
    program = remote.build.program("downloads")
    assert_passes_silently(remote.build.run(program, env=remote.client_environment()))


def round_trips(server, steps):
    settings = server.client_environment() | {"CULVERT_STATS": "1"}
    result = server.build.run(server.build.program("steps"), steps, env=settings)
    assert result.returncode == 0, result.stderr
    return int(re.search(r"(\d+) round trips", result.stderr)[1])


def test_a_step_costs_one_round_trip(remote):
    assert round_trips(remote, 60) - round_trips(remote, 10) == 50


@pytest.mark.concurrent
def test_a_program_that_exits_with_its_gateway_is_not_taken_for_an_outage(build, short_path):
    """As in a container. The gateway dies after the program's destructors, and before its end."""
    with Family() as family, TlsServer(build, short_path, "--grace", "1h") as server:
        family.awaited.add(server.process.pid)
        client = build.start(
            build.program("checked-work"), 1, 4096, "lingering", env=server.client_environment()
        )
        family.awaited.add(client.pid)
        assert client.stdout.readline().startswith("ready")
        (gateway,) = [pid for pid in family.members() if role_of(pid) == "client-side"]
        print(file=client.stdin, flush=True)
        os.waitid(os.P_PID, client.pid, os.WSTOPPED)
        os.kill(gateway, signal.SIGKILL)
        os.kill(client.pid, signal.SIGCONT)
        assert finish(client).returncode == 0
        wait_until(lambda: not children_of(server.process.pid), "the server has let go")
        assert "warn" not in server.log()
