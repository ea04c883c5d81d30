"""Memory quotas, the manager's check on them, and the choice of a GPU."""

import fcntl
import os
import random
import signal
import struct
import time
from pathlib import Path

import pytest
from harness import await_log, wait_until
from tenants import OK, OUT_OF_MEMORY, Client

COSTLY = {"CULVERT_SIM_CONTEXT_COST": "1"}  # a context takes 520 MiB
BLIND = {"CULVERT_SIM_BLIND_NVML": "1"}
LONGER_THAN_GRACE = 3  # seconds
ROUTES = "plain small awkward pitched async after-pool mapped mipmap stack heap context"


@pytest.fixture
def serve(start_server, short_path):
    """serve("memory = 1g"): a server with those keys for every tenant, and `reload` for others."""
    config = short_path / "tenants.ini"

    def start(keys, *options, env=None):
        config.write_text(f"[default]\n{keys}\n")
        server = start_server("--config", str(config), *options, env=env)

        def reload(keys):
            before = server.log().count("reloaded")
            config.write_text(f"[default]\n{keys}\n")
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: server.log().count("reloaded") > before, "the server has reloaded")

        server.reload = reload
        return server

    return start


@pytest.fixture
def smuggle():
    """Gives a worker memory that it does not know of, as sim/ledger.c describes."""
    folders = []

    def lock(server, client, mib):
        folders.append(os.open(f"/proc/{server.process.pid}", os.O_RDONLY))
        start = (client.worker << 36) + (1 << 35)
        request = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, start, mib << 20, 0)
        fcntl.fcntl(folders[-1], fcntl.F_OFD_SETLK, request)

    yield lock
    for folder in folders:
        os.close(folder)


@pytest.mark.concurrent
@pytest.mark.parametrize("sight", [{}, BLIND], ids=["measured", "predicted"])
def test_each_route_stops_at_the_quota(serve, build, sight):
    server = serve("memory = 1GiB", env=COSTLY | sight)
    result = server.run(build.program("quotas"), *ROUTES.split())
    verdicts = [line.split(":")[0] for line in result.stdout.splitlines()]
    assert verdicts == [f"ok {route}" for route in ROUTES.split()], result.stdout
    (line,) = result.stderr.splitlines()
    assert "GPU memory quota of 1024 MiB" in line
    assert "quota of" not in server.log()


def test_end_of_a_context_frees_what_it_held(serve, build):
    server = serve("memory = 2GiB", env=COSTLY | BLIND)
    assert "ok context: error 2 after 2 " in server.run(build.program("quotas"), "context").stdout


def test_processes_share_their_tenants_quota(serve):
    server = serve("memory = 1GiB")
    first, second = Client(server), Client(server)
    assert first("allocate 600") == OK
    assert second("allocate 600") == OUT_OF_MEMORY
    assert second("totals") == "1024 1024 1024"
    assert second("room") == "424"
    assert second("nvml_memory") == "1024 424 600 1024 0 424 600"
    first.process.kill()
    wait_until(lambda: second("room") == "1024", "the killed client's memory is free")
    assert second("allocate 1024") == OK


def test_agrees_with_a_model(serve):
    server, chance = serve("memory = 256m"), random.Random(7)
    held = {Client(server): [] for _ in range(3)}
    for _ in range(300):
        client, size = chance.choice(list(held)), 2 * chance.randrange(1, 40)
        room = 256 - sum(map(sum, held.values()))
        assert client("room") == str(room)
        if chance.random() < 0.05:
            assert client("reset") == OK
            held[client].clear()
        elif held[client] and chance.random() < 0.4:
            assert client("free") == OK
            held[client].pop()
        else:
            assert client(f"allocate {size}") == (OK if size <= room else OUT_OF_MEMORY)
            held[client] += [size] * (size <= room)


def test_context_that_does_not_fit_is_refused(serve):
    server = serve("memory = 1GiB", env=COSTLY)
    first, second = Client(server), Client(server)
    assert (first.started, second.started) == (OK, OUT_OF_MEMORY)
    assert first("room") == "504"
    first.complaints()
    wait_until(lambda: second("start") == OK, "the second context fits")


def test_client_may_ask_for_less_but_not_for_more(serve):
    server = serve("memory = 1GiB")
    modest, greedy = Client(server, CULVERT_MEMORY="100m"), Client(server, CULVERT_MEMORY="8g")
    assert (modest("totals"), greedy("totals")) == ("100 100 100", "1024 1024 1024")
    assert [modest("allocate 60") for _ in range(3)] == [OK, OUT_OF_MEMORY, OUT_OF_MEMORY]
    assert greedy("allocate 2000") == OUT_OF_MEMORY
    wait_until(lambda: modest("nvml_memory").startswith("100 40 60 "), "NVML shows its own use")
    (line,) = modest.complaints()
    assert "quota of 100 MiB" in line
    assert "--memory" in line


def test_pinned_quota_covers_managed_and_registered_memory(serve):
    server = serve("pinned = 8m")
    first, second = Client(server), Client(server)
    assert first("pin 6") == OK
    assert [second(f"{route} 4") for route in ("pin", "manage", "register")] == [OUT_OF_MEMORY] * 3
    assert first("free") == second("manage 4") == second("register 3") == OK
    assert first("pin 2") == OUT_OF_MEMORY
    assert second("reset") == first("pin 8") == OK
    (line,) = second.complaints()
    assert "pinned memory quota of 8 MiB" in line


def test_pageable_copies_work_without_room_for_staging(serve):
    client = Client(serve("pinned = 1m"))
    assert client("allocate 4") == client("round_trip 4") == client("pin 1") == OK
    assert client.complaints() == []


def test_limit_from_a_reload_sees_what_is_held(serve):
    server = serve("", env=COSTLY)
    client = Client(server)
    assert client("allocate 400") == client("pin 4") == OK
    server.reload("memory = 1GiB\npinned = 6m")
    assert client("room") == "104"
    assert client("allocate 200") == client("pin 4") == OUT_OF_MEMORY
    assert client("allocate 100") == OK


def test_lowered_quota_spares_what_was_held_but_no_more(serve, smuggle):
    server = serve("memory = 1GiB")
    client = Client(server)
    assert client("allocate 800") == OK
    server.reload("memory = 256m")
    time.sleep(LONGER_THAN_GRACE)
    assert client("allocate 2") == OUT_OF_MEMORY
    assert client("round_trip 1") == OK
    smuggle(server, client, 200)
    wait_until(lambda: client.worker not in server.workers(), "the client is ended")


def test_manager_ends_those_that_nvml_shows_above_a_limit(serve, smuggle):
    server = serve("memory = 2GiB")
    cheat, modest, honest = Client(server), Client(server, CULVERT_MEMORY="100m"), Client(server)
    assert honest("allocate 100") == OK
    smuggle(server, cheat, 3000)
    smuggle(server, modest, 300)
    wait_until(lambda: server.workers() == {honest.worker}, "both are ended")
    await_log(server, "over the quota of 2048 MiB")
    await_log(server, "over its own limit of 100 MiB")
    assert honest("round_trip 1") == OK


def test_says_once_that_nvml_cannot_see_the_workers(serve):
    server = serve("memory = 1GiB", env=COSTLY | BLIND)
    assert Client(server)("allocate 100") == OK
    wait_until(lambda: "NVML cannot see the workers" in server.log(), "the server says so")
    time.sleep(0.6)
    assert server.log().count("NVML cannot see the workers") == 1


def test_nothing_loads_nvml_without_a_limit(serve):
    server = serve("", "--no-confine")
    client = Client(server)
    assert client("allocate 100") == OK
    for pid in (server.process.pid, client.worker):
        assert "libnvidia-ml" not in Path(f"/proc/{pid}/maps").read_text()
