"""Lists of servers and names with several addresses: the choice, and keeping a job together."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from access import assert_works, complaint, network_address, new_token
from family import role_of
from harness import Server, await_log, finish, wait_until

CLIENT = Path(__file__).with_name("quota_client.py")
# Otherwise a server that a busy machine holds up for a second is passed over.
PATIENT = {"CULVERT_CONNECT_TIMEOUT": "5m"}


def order(client, words):
    print(words, file=client.stdin, flush=True)
    return client.stdout.readline().strip()


class Fleet:
    """Servers that each have their own key, unless they are given one state folder."""

    def __init__(self, build, start_server, folder, reserve_port):
        self.build, self.start_server, self.folder = build, start_server, folder
        self.reserve_port = reserve_port
        self.servers, self.tokens = [], []
        self.prefix = []

    def add(self, keys="", place=None, state=None):
        place = place or f"127.0.0.1:{self.reserve_port()}"
        config = self.folder / f"{len(self.servers)}.ini"
        config.write_text(f"[default]\n{keys}\n")
        state = state or config.with_suffix("")
        if not state.exists():
            self.tokens.append(new_token(self.build, state))
        options = "--state", str(state), "--config", str(config), f"--listen=tls://{place}"
        server = self.start_server(*options, env={"CULVERT_LOG": "info"})
        server.remote, server.options = network_address(server), options
        self.servers.append(server)
        return server

    def addresses(self):
        return ",".join(server.remote for server in self.servers)

    def launch(self, job, servers=None, **env):
        env = PATIENT | env | {"CULVERT_SERVER": servers or self.addresses(), "CULVERT_JOB": job}
        env |= {"CULVERT_TOKEN": ",".join(self.tokens), **self.build.preload()}
        return self.servers[0].start(*self.prefix, sys.executable, CLIENT, env=env)

    def start(self, job, servers=None, mib=0, **env):
        client = self.launch(job, servers, **env)
        assert order(client, "start") == "0", finish(client).stderr
        assert not mib or order(client, f"allocate {mib}") == "0"
        return client

    def home_of(self, client, service="CUDA"):
        """The one server that has given this process a worker."""
        pattern = rf"serves {service} to process {client.pid}\b"
        wait_until(lambda: any(re.search(pattern, s.log()) for s in self.servers), "it is logged")
        (home,) = (server for server in self.servers if re.search(pattern, server.log()))
        return home

    def complaint(self, servers=None, **env):
        return complaint(self.servers[0], servers or self.addresses(), " ".join(self.tokens), **env)


@pytest.fixture
def fleet(build, start_server, short_path, reserve_port):
    return Fleet(build, start_server, short_path, reserve_port)


@pytest.fixture
def dead():
    """Two addresses: one that refuses connections, and one that takes them and says nothing."""
    with socket.socket() as refusing, socket.create_server(("127.0.0.1", 0)) as mute:
        refusing.bind(("127.0.0.1", 0))
        yield [f"tls://127.0.0.1:{each.getsockname()[1]}" for each in (refusing, mute)]


def test_new_job_goes_where_most_is_free_and_a_known_one_stays(fleet):
    first, second = fleet.add(), fleet.add()
    fleet.start("early", first.remote, mib=2000)
    leader = fleet.start("job", mib=8000)
    assert fleet.home_of(leader) is second
    follower = fleet.start("job")
    assert fleet.home_of(follower) is second
    assert order(follower, "nvml_memory").startswith("16384")
    assert fleet.home_of(follower, "NVML") is second
    assert fleet.home_of(fleet.start("later")) is first

    second.process.send_signal(signal.SIGKILL)
    second.process.wait()
    options = *second.options[:-1], "--listen", second.remote
    successor = Server(fleet.build, second.socket.parent, *options, env={"CULVERT_LOG": "info"})
    try:
        network_address(successor)
        assert fleet.home_of(fleet.start("job")) is second  # they share the log
    finally:
        successor.stop()


def test_cuda_follows_nvml(fleet):
    fleet.add(), fleet.add()
    client = fleet.launch("job")
    assert order(client, "nvml_memory").startswith("16384")
    home = fleet.home_of(client, "NVML")
    fleet.start("rival", home.remote, mib=4000)
    assert order(client, "start") == "0"
    assert fleet.home_of(client) is home


@pytest.mark.concurrent
def test_jobs_that_start_at_once_stay_whole_and_get_their_room(fleet):
    for _ in range(3):
        fleet.add()
    lists = [fleet.addresses(), " ".join(reversed(fleet.addresses().split(",")))]
    jobs = [[fleet.launch(job, each, CULVERT_MEMORY="10g") for each in lists] for job in "abc"]
    for client in sum(jobs, []):
        print("start", file=client.stdin, flush=True)
    assert [client.stdout.readline() for client in sum(jobs, [])] == ["0\n"] * 6
    homes = [{fleet.home_of(client) for client in job} for job in jobs]
    assert [len(home) for home in homes] == [1, 1, 1]
    assert set.union(*homes) == set(fleet.servers)


def test_one_error_says_why_for_each(fleet, dead):
    full, rationed, crowded, draining, foreign = (
        fleet.add(keys) for keys in ("", "memory = 1g", "clients = 1", "", "")
    )
    fleet.tokens.pop()
    for server, mib in (full, 15000), (crowded, 0), (draining, 0):
        fleet.start("early", server.remote, mib=mib)
    draining.process.send_signal(signal.SIGTERM)
    await_log(draining, "drain")
    line = fleet.complaint(f"{fleet.addresses()}, {dead[0]}", CULVERT_MEMORY="2g")
    for address, cause in [
        (full.remote, "its emptiest GPU has 1384 MiB free"),
        (rationed.remote, "the quota of alice has 1024 MiB left"),
        (crowded.remote, "alice has the 1 client that it is allowed"),
        (draining.remote, "it is shutting down"),
        (foreign.remote, "its key does not match"),
        (dead[0], "Connection refused"),
    ]:
        assert f"{address} ({cause}" in line
    assert line.endswith("try again later")
    assert fleet.home_of(fleet.start("small", CULVERT_MEMORY="1200m")) is full
    pair = f"{draining.remote},{rationed.remote}"
    assert f"this job is at {draining.remote}" in fleet.complaint(pair, CULVERT_JOB="early")
    assert order(fleet.launch("monitor", CULVERT_MEMORY="20g"), "nvml_memory")


def test_dead_servers_are_passed_over(fleet, dead):
    alive = fleet.add()
    servers = ",".join([*dead, alive.remote])
    client = fleet.start("job", servers, CULVERT_LOG="info", CULVERT_CONNECT_TIMEOUT="10s")
    log = finish(client).stderr
    assert f"{dead[1]}: it did not answer in time" in log and f"{alive.remote}: it has room" in log


def test_an_ended_client_makes_room_before_its_worker_notices(fleet, dead):
    server = fleet.add("clients = 1")
    held = fleet.start("first", server.address)
    (worker,) = (pid for pid in server.workers() if role_of(pid) == "worker")
    os.kill(worker, signal.SIGSTOP)
    held.kill()
    held.communicate()
    assert fleet.home_of(fleet.start("second", f"{server.address},{dead[0]}")) is server


def test_one_server_is_not_asked_first(fleet):
    fleet.add()
    assert "it has room" not in finish(fleet.start("job", CULVERT_LOG="info")).stderr


def test_local_socket_in_a_list_shares_memory(fleet, dead):
    server = fleet.add()
    client = fleet.start("job", f"{server.address},{dead[0]}")
    await_log(server, rf"serves CUDA to process {client.pid}\n")  # so with no gateway


@pytest.mark.parametrize("name", ["a,b", "a, b,", "a,tcp:b"])
def test_path_with_a_comma_is_one_address(build, start_server, short_path, name):
    address = f"unix:{short_path}/{name}"
    server = start_server("--listen", address)
    await_log(server, re.escape(address))
    assert_works(server, address)
    shown = build.run(build.culvert, "run", "--server", address, "printenv", "CULVERT_SERVER")
    assert shown.stdout == address + "\n"


def test_any_spelling_of_a_list_reads_the_same(build):
    chance = random.Random(8)
    kinds = ["tls://a:1", "tcp://[::1]:2", "vsock:2:3", "unix:/a b", "unix:/c,d", "unix:/tls:e"]
    for _ in range(25):
        addresses = chance.choices(kinds, k=chance.randint(1, 6))
        text = addresses[0]
        for before, address in zip(addresses, addresses[1:], strict=False):
            gaps = [",", " , ", ",\r\n"] + ([] if before.startswith("unix") else [" ", "\n", ",,"])
            text += chance.choice(gaps) + address[:3].upper() + address[3:]
        shown = build.run(build.culvert, "run", "--server", text, "printenv", "CULVERT_SERVER")
        assert shown.stdout == ",".join(addresses) + "\n", text


def test_upstream_takes_a_list_and_a_file_of_tokens(fleet, start_server, short_path):
    first, second = fleet.add(), fleet.add()
    fleet.start("early", first.remote, mib=2000)
    tokens = short_path / "tokens"
    tokens.write_text("".join(f"# a server\r\n{token}\r\n\r\n" for token in fleet.tokens))
    relay = start_server("--upstream", fleet.addresses(), "--token-file", str(tokens))
    assert fleet.home_of(fleet.start("job", relay.address, mib=8000)) is second
    assert fleet.home_of(fleet.start("job", relay.address)) is second
    assert fleet.home_of(fleet.start("later", f"{relay.address},{relay.address}")) is first


def test_name_with_several_addresses(build, fleet, short_path):
    hosts = short_path / "hosts"
    addresses = "127.0.0.1", "127.0.0.2"
    hosts.write_text("".join(f"{address} gpus.test\n" for address in addresses))
    script = f'mount --bind {hosts} /etc/hosts && exec "$@"'
    fleet.prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    if subprocess.run([*fleet.prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("no mount namespace can be made")
    port = fleet.reserve_port(addresses)
    first, second = (fleet.add(place=f"{a}:{port}", state=short_path / "shared") for a in addresses)
    name = f"tls://gpus.test:{port}"
    homes = [fleet.home_of(fleet.start(job, name, mib=4000)) for job in ("a", "b", "a")]
    assert {homes[0], homes[1]} == {first, second} and homes[2] is homes[0]

    ps = *fleet.prefix, build.culvert, "ps", "--json", "--server", name
    env = PATIENT | {"CULVERT_TOKEN": fleet.tokens[0]}
    assert "it stands for several servers" in build.run(*ps, env=env).stderr
    homes[0].process.send_signal(signal.SIGINT)
    homes[0].process.wait()
    assert len(json.loads(build.run(*ps, env=env).stdout)["clients"]) == 1


def test_mistakes_in_lists_are_named(build, fleet):
    fleet.add(), fleet.add()
    for words, cause in [
        (["run", "--server=tls://a:1,b:2", "true"], "'b:2': the address has no known scheme"),
        (["run", "--server=" + "tls://a:1," * 500, "true"], "has over 4095 bytes"),
        (["ps", "--server", fleet.addresses()], "give --server one of"),
    ]:
        result = build.run(build.culvert, *words)
        assert result.returncode == 2 and cause in result.stderr
    in_clear = fleet.servers[0].remote.replace("tls", "tcp")
    assert "which of the tokens is its own" in fleet.complaint(in_clear)
    fleet.tokens[1] = fleet.tokens[1][:-1]
    assert "token 2 in CULVERT_TOKEN is not one whole token" in fleet.complaint()
