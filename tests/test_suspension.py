"""Suspending and resuming clients, on a simulated GPU small enough for any host's memory."""

import json
import random
import select
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import MODES, PATIENCE, finish, wait_until
from tls_server import TlsServer

WHOLE, NEARLY_ALL, OVER_HALF = 160, 150, 100  # in the MiB that the program counts in
SMALL = {"CULVERT_SIM_MEBIBYTES": str(WHOLE)}


@pytest.fixture
def server(start_server):
    return start_server(env=SMALL)


def culvert(server, verb, *words):
    return server.build.run(server.build.culvert, verb, "--server", server.address, *words)


def listing(server):
    result = culvert(server, "ps", "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


class Sleeper:
    """A client with a word each in plain, pinned, pooled and mapped memory, and a graph."""

    def __init__(self, server, mebibytes=16, env=None):
        self.server = server
        known = {row["id"] for row in listing(server)["clients"]}
        self.process = server.start(server.build.program("sleeper"), env=env)
        self.do("set-up", f"allocate {mebibytes}", "launch 1", "verify")
        (self.id,) = {row["id"] for row in listing(server)["clients"]} - known

    def tell(self, line):
        self.process.stdin.write(f"{line}\n")
        self.process.stdin.flush()

    def has_answered(self, seconds=0):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def expect(self, word="done"):
        assert self.has_answered(PATIENCE), "the client hung"
        line = b""
        while not line.endswith(b"\n"):  # unbuffered, so that select tells the truth
            byte = self.process.stdout.buffer.raw.read(1)
            assert byte, self.process.stderr.read() + self.server.log()
            line += byte
        assert line.decode() == f"{word}\n"

    def do(self, *lines):
        for line in lines:
            self.tell(line)
            self.expect()

    def row(self):
        return next(row for row in listing(self.server)["clients"] if row["id"] == self.id)

    def await_state(self, state):
        wait_until(lambda: self.row()["state"] == state, f"the client is {state}")

    def order(self, verb, *options):
        result = culvert(self.server, verb, *options, self.id)
        assert result.returncode == 0, result.stderr + self.server.log()

    def assert_refuses(self, reason):
        result = culvert(self.server, "suspend", self.id)
        assert result.returncode == 1
        assert reason in result.stderr
        assert reason in self.row()["cannot_suspend"]

    def end(self):
        result = finish(self.process)
        assert result.returncode == 0, result.stderr
        return result.stderr

    def await_end(self):
        wait_until(lambda: self.id not in self.server.workers(), "its worker has ended")


@pytest.mark.concurrent
@pytest.mark.parametrize("mode", MODES)
def test_a_suspended_client_gives_up_its_memory_and_its_next_call_resumes_it(server, mode):
    client = Sleeper(server, OVER_HALF, MODES[mode])
    charge = client.row()["memory"]
    client.order("suspend")
    row = client.row()
    assert row["memory"] == charge >= OVER_HALF << 20
    assert row["state"] == "suspended"
    assert row["memory_saved"] >= OVER_HALF << 20
    neighbour = Sleeper(server, NEARLY_ALL)
    neighbour.end()
    neighbour.await_end()
    client.do("launch 2", "verify")
    assert client.row()["memory_saved"] == 0
    assert client.end() == ""


def test_resume_needs_no_call_and_orders_may_be_repeated(server):
    client = Sleeper(server)
    for verb in ("resume", "suspend", "suspend", "resume", "resume"):
        client.order(verb)
        assert (client.row()["state"] == "suspended") == (verb == "suspend")
    client.do("verify")


@pytest.mark.concurrent
def test_a_busy_client_is_held_and_loses_nothing(server):
    client = Sleeper(server)
    client.tell("busy")
    client.expect("busy")
    chance = random.Random(7)
    for _ in range(8):
        time.sleep(chance.uniform(0, 0.02))
        client.order("suspend", "--hold")
        assert client.row()["state"] == "held"
        client.order("resume")
    client.tell("verify")
    client.expect()
    client.expect()
    assert client.end() == ""


def test_a_busy_client_comes_back_by_itself(server):
    client = Sleeper(server)
    client.tell("busy")
    client.expect("busy")
    client.order("suspend")
    client.tell("verify")
    client.expect()
    client.expect()
    assert client.row()["state"] != "suspended"


@pytest.mark.parametrize(
    ("cause", "cure", "reason"),
    [
        ("export-memory", "free", "IPC memory"),
        ("export-event", "destroy-event", "IPC event"),
        ("capture", "end-capture", "open capture"),
        ("managed", "unload", "__managed__"),
        ("map-host", "unmap-host", "host memory from cuMemCreate"),
        ("export-handle", None, "shareable memory handle"),
    ],
)
def test_a_client_that_cannot_be_suspended_says_why_and_runs_on(server, cause, cure, reason):
    client = Sleeper(server)
    client.do(cause)
    wait_until(lambda: reason in (client.row()["cannot_suspend"] or ""), "a queued call arrives")
    client.assert_refuses(reason)
    if cure:
        client.do(cure)
        client.order("suspend")
    client.do("launch 2", "verify")


def test_a_fault_that_nobody_has_seen_yet_forbids_it(server):
    client = Sleeper(server)
    client.do("fault")
    client.assert_refuses("fault")


@pytest.mark.parametrize("context", [[], ["context"]], ids=["primary", "created"])
def test_a_blocked_host_function_keeps_an_idle_client_running(start_server, context):
    client = Sleeper(start_server("--suspend-idle", "200ms"))
    client.do(*context, "block")
    wait_until(lambda: "still running" in (client.row()["cannot_suspend"] or ""), "it refuses")
    client.do("unblock")
    client.await_state("suspended")
    assert client.end() == ""


def test_a_checkpoint_that_the_driver_refuses_is_not_tried_again(start_server):
    server = start_server(env={"CULVERT_SIM_FAIL": "cuCheckpointProcessCheckpoint:1:801"})
    client = Sleeper(server)
    for _ in range(2):
        client.assert_refuses("the driver has refused")
        client.do("launch 2", "verify")


def test_a_resume_waits_for_room_and_says_so(server):
    client = Sleeper(server, OVER_HALF)
    client.order("suspend")
    neighbour = Sleeper(server, OVER_HALF)
    neighbour.do("export-memory")
    client.do("launch 2")
    client.tell("verify")
    client.await_state("waiting for room")
    assert "until the GPU has room" in client.process.stderr.readline()
    neighbour.do("free")
    client.expect()
    assert client.end() == ""


def test_an_idle_client_makes_room(server):
    client = Sleeper(server, OVER_HALF)
    client.order("suspend")
    neighbour = Sleeper(server, OVER_HALF)
    client.do("launch 2", "verify")
    assert neighbour.row()["state"] == "suspended"
    client.end()
    neighbour.do("verify")


def test_two_resumes_never_count_on_the_same_room_even_without_a_manager(server):
    clients = []
    for _ in range(3):
        clients.append(Sleeper(server, OVER_HALF))
        clients[-1].order("suspend")
    server.process.kill()
    server.process.wait()

    def verify_and_end(client):
        client.do("launch 2", "verify")
        return client.end()

    with ThreadPoolExecutor() as pool:
        assert len(list(pool.map(verify_and_end, clients))) == 3
    assert "is lost" not in server.log()


@pytest.mark.parametrize("ending", ["runtime", "release"])
def test_a_held_client_can_exit(server, ending):
    client = Sleeper(server)
    if ending == "runtime":
        client.do("runtime")
    client.order("suspend", "--hold")
    if ending == "release":
        client.do("release")
    assert client.end() == ""
    client.await_end()


def test_releases_that_were_put_off_are_made_after_the_restore(server):
    client = Sleeper(server, OVER_HALF)
    client.order("suspend")
    client.do("release")
    assert client.row()["state"] == "suspended"
    client.do("set-up", f"allocate {OVER_HALF}", "launch 2", "verify")
    assert client.end() == ""


def test_a_remote_client_is_suspended_when_idle_and_resumes(build, short_path):
    address = f"unix:{short_path}/socket"
    with TlsServer(build, short_path, "--listen", address, "--suspend-idle", "300ms") as server:
        server.address = address
        server.start = lambda program, env: build.start(program, env=server.client_environment())
        client = Sleeper(server)
        for value in range(2):
            client.await_state("suspended")
            client.do(f"launch {value}", "verify")
        assert client.end() == ""


def wake_ups(pid):
    statuses = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    return [line for text in statuses for line in text.splitlines() if "ctxt_switches" in line]


def test_a_suspended_client_leaves_its_server_asleep(server):
    client = Sleeper(server)
    client.order("suspend")

    def both_sleep():
        before = wake_ups(server.process.pid), wake_ups(client.id)
        time.sleep(0.6)
        return before == (wake_ups(server.process.pid), wake_ups(client.id))

    wait_until(both_sleep, "the manager and the worker sleep")


@pytest.mark.parametrize("duration", ["soon", "-1", "9999d"])
def test_a_bad_duration_is_refused(build, short_path, duration):
    place = f"--listen=unix:{short_path}/socket"
    result = build.run(build.culvert, "serve", "--sim", place, f"--suspend-idle={duration}")
    assert result.returncode == 2
    assert "--suspend-idle needs a duration" in result.stderr


RESTORE_WITHOUT_ROOM = f"""
import ctypes as c, os, sys, threading
cuda, me, word = c.CDLL("libcuda.so.1"), os.getpid(), c.c_void_p()
assert cuda.cuInit(0) == cuda.cuCtxCreate_v2(c.byref(word), 0, 0) == 0
assert cuda.cuMemAlloc_v2(c.byref(word), c.c_size_t({OVER_HALF} << 20)) == 0
print(flush=True)
input()
assert cuda.cuCheckpointProcessLock(me, None) == 0
caller = threading.Thread(target=cuda.cuInit, args=[0], daemon=True)
caller.start()
caller.join(0.1)
assert caller.is_alive() and cuda.cuCheckpointProcessCheckpoint(me, None) == 0
print(flush=True)
for _ in sys.stdin:
    print(cuda.cuCheckpointProcessRestore(me, None), flush=True)
"""


def test_the_simulator_holds_calls_and_fails_a_restore_without_room_for_good(build, short_path):
    settings = {"LD_LIBRARY_PATH": str(build.sim_dir), "CULVERT_SIM_MACHINE": str(short_path)}

    def start():
        program = sys.executable, "-c", RESTORE_WITHOUT_ROOM
        process = build.start(*program, env=settings | SMALL | build.preload())
        assert process.stdout.readline() == "\n"
        return process

    def step(process):
        print(file=process.stdin, flush=True)
        return process.stdout.readline()

    first = start()
    assert step(first) == "\n"
    second = start()
    assert step(first) == "2\n"
    finish(second)
    assert step(first) == "304\n"
    finish(first)
