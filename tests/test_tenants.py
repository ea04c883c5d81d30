"""Who a client's tenant is, the config file, and what draining and restarting do to clients."""

import os
import re
import signal
from pathlib import Path

import pytest
from harness import PATIENCE, Server, finish, wait_until
from tls_server import TlsServer

INFO = {"CULVERT_LOG": "info"}


class Counter:
    """A client whose state on the device can be checked again and again."""

    def __init__(self, server, env=None):
        self.process = server.start(server.build.program("cases"), "count_on_request", env=env)
        self.count = 0
        assert self.process.stdout.readline() == "0\n", finish(self.process).stderr

    def check(self):
        self.count += 1
        self.process.stdin.write("\n")
        self.process.stdin.flush()
        assert self.process.stdout.readline() == f"{self.count}\n"

    def end(self):
        assert finish(self.process).returncode == 0


def refusal(server, env=None):
    """Empty if a client is admitted."""
    return server.run(server.build.program("cases"), "print_result_of_init", env=env).stderr


@pytest.fixture
def config(short_path):
    return short_path / "tenants.ini"


@pytest.fixture
def configured(start_server, config):
    def start(text, *options, env=None):
        config.write_bytes(text.encode())
        return start_server("--config", config, *options, env=env)

    return start


def reload(server, config, text, answer):
    before = server.log().count(answer)
    config.write_text(text)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log().count(answer) > before, "the server has read the file")


def test_a_socket_names_the_tenant_before_a_user_does(configured, short_path):
    other = f"unix:{short_path}/other"
    text = f"[tenant ann]\nusers = {os.getuid()}\n[tenant bob]\nsocket = {other}\n"
    server = configured("[default]\nclients = 1\n" + text, "--listen", other)
    as_bob = {"CULVERT_SERVER": other}
    clients = [Counter(server), Counter(server, as_bob)]
    assert "ann already has the 1 client" in refusal(server)
    assert "bob already has the 1 client" in refusal(server, as_bob)
    clients[0].end()
    assert refusal(server) == ""
    clients[1].check()


def test_a_token_names_the_tenant(build, short_path, config):
    config.write_text("[tenant tenant]\nclients = 1\n")
    with TlsServer(build, short_path, "--config", config) as server:
        command = build.program("cases"), "count_on_request"
        first = build.start(*command, env=server.client_environment())
        assert first.stdout.readline() == "0\n"
        assert "1 client" in build.run(*command, env=server.client_environment()).stderr
        other = server.client_environment(token=server.tokens("create", "other"))
        assert build.run(*command, env=other).stdout == "0\n"
        assert finish(first).returncode == 0


def test_one_client_after_another_fits_a_limit_of_one(configured):
    server = configured("[default]\nclients = 1\n")
    assert [refusal(server) for _ in range(10)] == [""] * 10


def test_an_ended_client_leaves_its_place_before_its_worker_notices(configured):
    server = configured("[default]\nclients = 1\n")
    held = Counter(server)
    (worker,) = server.workers()
    os.kill(worker, signal.SIGSTOP)
    held.process.kill()
    held.process.communicate()
    assert refusal(server) == ""


def test_a_file_from_windows_reads_like_a_clean_one(configured):
    text = '\ufeff; note\r\nVersion = 1\r\n\r\n [ DEFAULT ]  # all\r\n\tClients : "1" ; one\r\n'
    server = configured(text + "MEMORY=8 GiB\r\npinned = Unlimited")
    held = Counter(server)
    assert "1 client" in refusal(server)
    held.check()


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("memory = 1g", 1, "in no section"),
        ("", 1, "has no section"),
        ("version = 2", 1, "newer culvert"),
        ("[alice]", 1, "[tenant NAME]"),
        ("[tenant a/b]", 1, "no tenant's name"),
        ("[tenant a", 1, "must end with ']'"),
        ("[tenant a]\n\n[tenant a]", 3, "line 1 has this section"),
        ("[default]\nmemroy = 1g", 2, "'memroy' is unknown"),
        ("[default]\nmemory = lots", 2, "'lots' is no size"),
        ("[default]\nmemory = 8", 2, "at least 1 MiB"),
        ("[default]\npinned =", 2, "has no value"),
        ("[default]\nshare = 0", 2, "from 1 to 10000"),
        ("[default]\nclients = -1", 2, "no whole number"),
        ("[default]\nshare = 1\nSHARE = 2", 3, "has share already"),
        ("[default]\ndevices = 0, first", 2, "'first' names no GPU"),
        ("[default]\noperator = yes", 2, "for one tenant"),
        ("[default]\nmemory 1g", 2, "no '='"),
        ("[tenant a]\nusers = no-such-user", 2, "no user 'no-such-user'"),
        ("[tenant a]\nusers = 7\n[tenant b]\nusers = 7", 4, "belongs to a"),
        ("[tenant a]\nsocket = /not/listened/on", 1, "--listen unix:/not/listened/on"),
        ("[default]\n\x1b[2J = 1", 2, "\\x1b[2J"),
    ],
)
def test_a_bad_file_names_its_line(build, short_path, config, text, line, cause):
    config.write_text(text)
    place = short_path / "socket"
    result = build.run(
        build.culvert, "serve", "--sim", "--listen", f"unix:{place}", "--config", config
    )
    assert result.returncode == 1 and not place.exists()
    assert f"{config}, line {line}: " in result.stderr and cause in result.stderr


def test_a_reload_takes_a_good_file_whole_and_nothing_of_a_bad_one(configured, config):
    server = configured("[default]\nclients = 1\n")
    first = Counter(server)
    reload(server, config, "[default]\nclients = 2\nshare = x\n", "line 3")
    assert "1 client" in refusal(server)
    reload(server, config, "[default]\nclients = 2\n", "reloaded")
    second = Counter(server)
    reload(server, config, "[default]\nclients = 1\n", "reloaded")
    first.check()
    second.check()


def test_a_tenant_sees_only_its_devices(configured):
    server = configured("[default]\ndevices = 2\n", env={"CULVERT_SIM_DEVICES": "3"})
    command = server.build.program("cases"), "list_buses_of_late_choice"
    assert server.run(*command).stdout.split() == ["3"]
    assert server.run(*command, env={"CUDA_VISIBLE_DEVICES": "1"}).stdout == "error 100\n"


def test_a_warm_worker_serves_only_its_tenant(configured, short_path):
    other = f"unix:{short_path}/other"
    text = f"[tenant ann]\nusers = {os.getuid()}\n[tenant bob]\nsocket = {other}\n"
    server = configured(text, "--listen", other, "--warm", "1", env=INFO)

    def warm():
        return re.findall(r"warm worker (\d+) is ready", server.log())

    def bobs():
        return re.findall(r"worker (\d+) serves CUDA to process \d+ of bob", server.log())

    for count in 1, 2:
        wait_until(lambda count=count: len(warm()) == count, "a worker is warm")
        assert refusal(server, {"CULVERT_SERVER": other}) == ""
    wait_until(lambda: len(bobs()) == 2, "both are logged")
    assert bobs()[0] != warm()[0] and bobs()[1] == warm()[1]


@pytest.mark.parametrize("value", ["8", "lots", "0"])
def test_a_bad_memory_request_is_refused(build, server, value):
    result = build.run(build.culvert, "run", "--sim", "--memory", value, "--", "true")
    assert result.returncode == 2 and "such as 8GiB" in result.stderr
    assert "such as 8GiB" in refusal(server, {"CULVERT_MEMORY": value})


def start_draining(server):
    server.process.terminate()
    wait_until(lambda: "draining" in server.log(), "the server drains")


def test_draining_refuses_new_clients_and_waits_for_the_old(server):
    client = Counter(server)
    start_draining(server)
    assert "shutting down" in refusal(server)
    client.check()
    client.end()
    assert server.process.wait(PATIENCE) == 0 and not server.socket.exists()


def test_an_interrupt_ends_the_clients_of_a_draining_server(server):
    client = Counter(server)
    start_draining(server)
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(PATIENCE) == 0
    assert "has ended" in finish_after_a_request(client)


def finish_after_a_request(client):
    client.process.stdin.write("\n")
    return finish(client.process).stderr


@pytest.mark.parametrize("how", ["kill", "terminate twice", "drain"])
def test_a_successor_takes_over_the_clients(build, configured, config, how):
    old = configured("[default]\nclients = 2\n")
    stays, leaves = Counter(old), Counter(old)
    workers = old.workers()
    if how == "kill":
        old.process.kill()
    else:
        start_draining(old)
    if how == "terminate twice":
        old.process.terminate()
    if how != "drain":
        old.process.wait(PATIENCE)
        stays.check()
    new = Server(build, old.socket.parent, "--config", config, env=INFO)
    try:
        old.process.wait(PATIENCE)
        wait_until(lambda: new.log().count("took over") == 2, "both are taken over")
        assert "2 clients" in refusal(new)
        leaves.end()
        assert refusal(new) == ""
        stays.check()
    finally:
        new.stop()
    assert "has ended" in finish_after_a_request(stays)
    wait_until(lambda: not any(Path(f"/proc/{w}/exe").exists() for w in workers), "they are gone")


def test_the_processes_of_a_job_see_the_gpus_in_one_order(start_server):
    server = start_server(env={"CULVERT_SIM_DEVICES": "2"})
    first = Counter(server, {"CULVERT_JOB": "a"})

    def buses(**settings):
        command = server.build.program("cases"), "list_buses_of_late_choice"
        return server.run(*command, env=settings).stdout.split()

    assert buses(CULVERT_JOB="b") == ["2", "1"]
    assert buses(CULVERT_JOB="a") == buses(CUDA_VISIBLE_DEVICES="0,1") == ["1", "2"]
    first.check()
