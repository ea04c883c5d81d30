"""Tokens with a memory limit, an expiry or a label, and the versions of their file."""

import hashlib
import signal

import pytest
from access import (
    assert_works,
    complaint,
    network_address,
    new_token,
    next_call,
    running_client,
    token_command,
)
from harness import Server, await_log, finish, wait_until
from test_quotas import OK, OUT_OF_MEMORY, Client, smuggle  # noqa: F401

SECRET = bytes(range(32))
VERSION_1 = """culvert tokens 1
sha256=630dcd2966c4336691125448bbb25b4ff412a49c732db2c8abc1b8581bd710dd tenant=alice \
created=2026-01-31T12:00:00Z
sha256=0000000000000000000000000000000000000000000000000000000000000001 tenant=bob \
created=2026-01-31T12:00:01Z revoked=2026-02-01T08:30:00Z
"""


@pytest.fixture
def serve(start_server, short_path, reserve_port):
    def start(*options):
        listen = f"--listen=tls://127.0.0.1:{reserve_port()}"
        server = start_server("--state", str(short_path), listen, *options)
        server.remote = network_address(server)
        return server

    return start


def client_with(server, token):
    return Client(server, CULVERT_SERVER=server.remote, CULVERT_TOKEN=token)


def test_limit_covers_a_tokens_processes_within_the_tenants_quota(build, serve, short_path):
    config = short_path / "tenants.ini"
    config.write_text("[tenant alice]\nmemory = 1500m\n")
    job, other_job = (new_token(build, short_path, "alice", "--memory", "1 GiB") for _ in range(2))
    server = serve("--config", str(config))
    first, second, other = (client_with(server, token) for token in (job, job, other_job))
    assert first("allocate 600") == OK
    assert second("allocate 600") == OUT_OF_MEMORY
    assert second("totals") == "1024 1024 1024"
    assert second("nvml_memory") == "1024 424 600 1024 0 424 600"
    assert other("room") == "900"
    assert other("allocate 1000") == OUT_OF_MEMORY
    assert "tenant alice has a GPU memory quota of 1500 MiB" in other.complaints()[0]
    first.complaints()
    wait_until(lambda: second("room") == "1024", "the first client's memory is free")
    assert "this token has a GPU memory quota of 1024 MiB" in second.complaints()[0]


def test_limit_survives_a_restart_and_is_checked_by_nvml(build, serve, short_path, smuggle):  # noqa: F811
    token = new_token(build, short_path, "alice", "--memory=1g")
    server = serve()
    first = client_with(server, token)
    assert first("allocate 600") == OK
    server.process.send_signal(signal.SIGKILL)
    server.process.wait()
    options = "--state", str(short_path), "--listen", server.remote
    successor = Server(build, server.socket.parent, *options)
    try:
        successor.remote = network_address(successor)
        second = client_with(successor, token)
        assert second("allocate 600") == OUT_OF_MEMORY
        assert second("allocate 400") == OK
        assert first("allocate 100") == OUT_OF_MEMORY
        smuggle(successor, second, 800)
        await_log(successor, rf"ended worker {second.worker} .* NVML shows its token with")
        assert first("round_trip 1") == OK
    finally:
        successor.stop()


def test_expiry_ends_running_programs_and_refuses_new_ones(build, serve, short_path):
    token = new_token(build, short_path, "alice", "--expires", "1h")
    server = serve()
    client = running_client(server, server.remote, token)
    tokens = short_path / "tokens"
    tokens.write_text(tokens.read_text().replace("expires=20", "expires=19"))
    wait_until(lambda: next_call(client) != 0, "the program has lost the GPU")
    assert "the token has expired" in finish(client).stderr
    assert "the token has expired" in complaint(server, server.remote, token)


def test_revoke_takes_a_label(build, tmp_path):
    for tenant, label in ("a", "job:1"), ("b", "job:1"), ("a", "job:12"):
        new_token(build, tmp_path, tenant, "--label", label, "--memory=2g")
    assert token_command(build, tmp_path, "revoke", "--label=job:1").stdout.count("revoked") == 2
    rows = [line.split() for line in token_command(build, tmp_path, "list").stdout.splitlines()]
    assert [row[2] == "-" for row in rows[1:]] == [False, False, True]
    assert rows[3][3:] == ["a", "2048MiB", "-", "job:12"]
    result = token_command(build, tmp_path, "revoke", "b", "--label=job:12")
    assert result.returncode == 1 and "has the label 'job:12'" in result.stderr


def test_version_1_file_opens_whole(build, serve, short_path):
    assert hashlib.sha256(SECRET).hexdigest() in VERSION_1
    tokens = short_path / "tokens"
    fingerprint = new_token(build, short_path).split("-")[2]
    tokens.write_text(VERSION_1)
    new_token(build, short_path)
    assert tokens.read_text().startswith(VERSION_1)  # so an older release still reads it
    new_token(build, short_path, "carol", "--memory=1g")
    assert tokens.read_text().startswith(VERSION_1.replace("tokens 1", "tokens 2"))
    tokens.write_text(VERSION_1)
    server = serve()
    assert_works(server, server.remote, f"culvert1-{SECRET.hex()}-{fingerprint}")


@pytest.mark.parametrize(
    "words, cause",
    [
        ("create a --memory=0", "no size of at least 1 MiB"),
        ("create a --expires=0", "at least 1s"),
        ("create a --expires=soon", "needs a duration"),
        ("create a --label=a#b", "a label has"),
        ("revoke a --memory=1g", "are for `create`"),
        ("revoke", "an ID or --label"),
    ],
)
def test_bad_terms_are_named(build, tmp_path, words, cause):
    result = token_command(build, tmp_path, *words.split())
    assert result.returncode == 2 and cause in result.stderr
    assert not (tmp_path / "tokens").exists()
