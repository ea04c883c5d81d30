"""Room for making and restoring contexts, which the driver may allow one try. Sizes are in MiB."""

import json
import select
import sys

import pytest
from harness import PATIENCE, finish, wait_until

CONTEXT = 520
OUT_OF_MEMORY, UNAVAILABLE = 2, 46

# It touches none of its memory, so a large GPU costs the host nothing.
HOLDER = """
import ctypes as c, sys, time
cuda, word, blocks = c.CDLL("libcuda.so.1"), c.c_void_p(), []
def start():
    return (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(c.byref(word), 0)
            or cuda.cuCtxSetCurrent(word))
def create():
    return cuda.cuInit(0) or cuda.cuCtxCreate_v2(c.byref(word), 0, 0)
def take(size):
    blocks.append(c.c_void_p())
    return cuda.cuMemAlloc_v2(c.byref(blocks[-1]), c.c_size_t(size << 20))
def leave(size):
    free = c.c_size_t()
    return cuda.cuMemGetInfo_v2(c.byref(free), c.byref(word)) or take((free.value >> 20) - size)
def free():
    return cuda.cuMemFree_v2(blocks.pop())
for line in sys.stdin:
    print(eval(line), flush=True)
"""


class Holder:
    """Calling it evaluates an expression in the program above."""

    def __init__(self, server, env=None):
        self.server = server
        preload = server.build.preload()
        self.process = server.start(sys.executable, "-c", HOLDER, env=(env or {}) | preload)

    def tell(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def hear(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], self.server.log()
        return int(self.process.stdout.readline())

    def __call__(self, expression):
        self.tell(expression)
        return self.hear()

    def command(self, *words):
        build = self.server.build
        result = build.run(build.culvert, *words, "--server", self.server.address)
        assert result.returncode == 0, result.stderr + self.server.log()
        return result.stdout

    def row(self):
        rows = json.loads(self.command("ps", "--json"))["clients"]
        return next(row for row in rows if row["pid"] == self.process.pid)

    def await_state(self, state):
        wait_until(lambda: self.row()["state"] == state, f"the client is {state}")


@pytest.fixture
def start(start_server, short_path):
    """Returns a server, and a process outside it that leaves so much of its GPU."""
    machine = {
        "CULVERT_SIM_MACHINE": str(short_path),
        "CULVERT_SIM_CONTEXT_COST": "1",
        "CULVERT_SIM_ONE_CONTEXT_TRY": "1",
        "CULVERT_SIM_RESTORE_MS": "1000",
    }

    def start(left, *options):
        server = start_server(*options, env=machine | {"CULVERT_LOG": "info"})
        outsider = Holder(server, machine | {"LD_LIBRARY_PATH": str(server.build.sim_dir)})
        assert outsider(f"start() or leave({left})") == 0
        return server, outsider

    return start


def suspended(server):
    client = Holder(server)
    assert client("start()") == 0
    client.command("suspend", client.row()["id"])
    return client


@pytest.mark.parametrize("way", ["start", "create"])
@pytest.mark.parametrize("movable", [700, 130], ids=["plenty", "barely"])
def test_room_is_made_before_the_first_try_at_a_context(start, way, movable):
    server, _ = start(CONTEXT + movable + 400, "--swap=1G")
    first = Holder(server)
    assert first(f"start() or take({movable})") == 0
    assert Holder(server)(f"{way}()") == 0
    assert 120 <= first.row()["memory_swapped"] >> 20 <= 600


@pytest.mark.concurrent
def test_clients_that_start_at_once_and_fill_the_gpu_all_get_contexts(start):
    server, _ = start(4 * CONTEXT + 300, "--swap=1G")
    clients = [Holder(server) for _ in range(4)]
    for client in clients:
        client.tell("start() or sum(take(50) for _ in range(4))")
    assert [client.hear() for client in clients] == [0] * 4


def test_a_context_that_fits_moves_nobody(start):
    server, _ = start(CONTEXT + 100 + 700, "--swap=256M")
    first = Holder(server)
    assert first("start() or take(100)") == 0
    assert Holder(server)("start()") == 0
    assert first.row()["memory_swapped"] == 0


def test_a_context_for_which_there_can_be_no_room_runs_out_of_memory(start):
    server, _ = start(300, "--swap=256M")
    assert Holder(server)("start()") == OUT_OF_MEMORY


@pytest.mark.parametrize("options", [[], ["--swap=64M"]], ids=["alone", "swap"])
@pytest.mark.parametrize("greed", ["take(400)", "create()"])
def test_a_neighbour_cannot_take_the_room_of_a_restore(start, options, greed):
    server, _ = start(2 * CONTEXT + 300, *options)
    client = suspended(server)
    neighbour = Holder(server)
    assert neighbour("start()") == 0
    client.tell("take(1)")
    client.await_state("resuming")
    assert neighbour(greed) == OUT_OF_MEMORY
    assert client.hear() == 0


@pytest.mark.parametrize("options", [[], ["--swap=64M"]], ids=["alone", "swap"])
def test_a_warm_worker_gives_way_to_a_client_and_stays_out_of_its_restore(start, options):
    server, outsider = start(4 * CONTEXT, "--warm=1", *options)
    wait_until(lambda: server.log().count("is ready") == 1, "a worker is warm")
    assert outsider("leave(300)") == 0
    client = suspended(server)
    wait_until(lambda: server.log().count("is ready") == 2, "another has taken the room")
    assert client("take(1)") == 0


def test_a_restore_does_not_trust_room_that_was_free_for_a_moment(start):
    server, outsider = start(CONTEXT + 300)
    client = suspended(server)
    assert outsider("take(600)") == 0
    client.tell("take(1)")
    client.await_state("waiting for room")
    assert outsider("free() or time.sleep(0.2) or take(600) or time.sleep(1) or free()") == 0
    assert client.hear() == 0


def test_a_restore_that_an_outsider_has_spoilt_ends_in_an_error(start):
    server, outsider = start(CONTEXT + 300)
    client = suspended(server)
    client.tell("take(1)")
    client.await_state("resuming")
    assert outsider("time.sleep(0.2) or take(600)") == 0
    wait_until(lambda: "took the room" in server.log(), "the restore has failed")
    assert outsider("free()") == 0
    assert client.hear() == UNAVAILABLE
    assert "has ended" in finish(client.process).stderr
