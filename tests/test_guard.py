"""A confined worker's checks on handles, host addresses and IPC handles."""

import re

import pytest
from harness import assert_passes_silently, await_log, finish, wait_until

OPENED = ["0", "0"]
REFUSED = ["1", "1"]  # CUDA_ERROR_INVALID_VALUE


@pytest.fixture
def forger(build):
    return build.program("forging-client")


@pytest.mark.parametrize(
    "case", ["forged_handles", "retired_handles", "launches", "forged_addresses"]
)
def test_forgeries_are_refused_and_the_worker_lives_on(server, forger, case):
    assert_passes_silently(server.run(forger, case, 0))


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("case", ["churn", "mappings"])
def test_the_checks_agree_with_a_model(server, forger, case, seed):
    assert_passes_silently(server.run(forger, case, seed))


def test_a_refusal_is_logged_once_for_each_call(server, forger):
    assert_passes_silently(server.run(forger, "churn", 0))
    await_log(server, "was refused")
    assert re.findall(r"(\w+) was refused", server.log()) == ["cuStreamCopyAttributes"]


def test_an_unconfined_worker_checks_nothing(start_server, forger):
    result = start_server("--no-confine").run(forger, "retired_handles", 0)
    assert "gave 801, not 1" in result.stderr


@pytest.fixture
def two_tenants(start_server, short_path):
    """A server, and the settings of a client of its second tenant."""
    other = short_path / "other"
    config = short_path / "tenants.ini"
    config.write_text(f"[tenant other]\nsocket = {other}\n")
    server = start_server("--listen", f"unix:{other}", "--config", str(config))
    return server, {"CULVERT_SERVER": f"unix:{other}"}


def opening(server, forger, handles, env=None):
    result = server.run(forger, "open", *handles, env=env)
    assert_passes_silently(result)
    return result.stdout.split()


def test_only_its_own_tenant_opens_an_ipc_handle(two_tenants, forger):
    server, other = two_tenants
    exporter = server.start(forger, "export", 2000)
    handles = exporter.stdout.readline().split()
    assert opening(server, forger, handles, other) == REFUSED
    assert opening(server, forger, handles) == OPENED
    # The simulator ignores the last word of each.
    altered = [*handles[:7], "1", *handles[8:15], "1"]
    assert opening(server, forger, altered) == REFUSED
    assert_passes_silently(finish(exporter))


def test_ipc_handles_end_with_their_worker(server, forger):
    bystander = server.start(forger, "export", 0)
    kept = bystander.stdout.readline().split()
    workers = server.workers()
    ended = server.run(forger, "export", 0).stdout.split()
    wait_until(lambda: server.workers() <= workers, "the exporter's worker has ended")
    successor = server.start(forger, "export", 0)
    assert successor.stdout.readline()
    assert opening(server, forger, ended) == REFUSED
    assert opening(server, forger, kept) == OPENED
