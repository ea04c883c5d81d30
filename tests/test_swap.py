"""Swapping, on a simulated GPU that is small enough to fill quickly. Sizes are in MiB."""

import json
import os
import random
import select
import signal
import time
import urllib.request
from pathlib import Path

import pytest
from harness import PATIENCE, Server, finish, wait_until
from tenants import Tenants

GPU, SWAP = 128, 192
ROUTES = ["plain", "pitched", "pool", "own-pool", "mapped", "shareable", "unmapped"]
EVENTS = int(os.environ.get("CULVERT_TEST_SWAP_EVENTS", "40"))


def settings(folder, mebibytes=GPU):
    return {"CULVERT_SIM_MEBIBYTES": str(mebibytes), "CULVERT_SIM_MACHINE": str(folder)}


@pytest.fixture
def server(start_server, short_path):
    return start_server(f"--swap={SWAP}M", env=settings(short_path))


def culvert(server, *words):
    result = server.build.run(server.build.culvert, *words, "--server", server.address)
    assert result.returncode == 0, result.stderr + server.log()
    return result.stdout


def listing(server):
    return json.loads(culvert(server, "ps", "--json"))


class Swapper:
    """tests/programs/swapper.c. Calling it gives it orders, and returns its last answer."""

    def __init__(self, server, *orders, **env):
        self.server = server
        self.process = server.start(server.build.program("swapper"), env=env)
        assert self("nothing", *orders) == "done"

    def tell(self, order):
        print(order, file=self.process.stdin, flush=True)

    def has_answered(self, seconds=0):
        return bool(select.select([self.process.stdout], [], [], seconds)[0])

    def hear(self):
        assert self.has_answered(PATIENCE), f"the client hung\n{self.server.log()}"
        line = b""
        while not line.endswith(b"\n"):  # unbuffered, so that select tells the truth
            byte = self.process.stdout.buffer.raw.read(1)
            assert byte, self.process.stderr.read() + self.server.log()
            line += byte
        return line.decode().strip()

    def __call__(self, *orders):
        answer = "done"
        for order in orders:
            assert answer == "done"
            self.tell(order)
            answer = self.hear()
        return answer

    def interrupt(self):
        """Ends `busy` or `poll`, and returns its count of rounds."""
        rounds = int(self("nothing"))
        assert self.hear() == "done"
        return rounds

    def row(self):
        return next(r for r in listing(self.server)["clients"] if r["pid"] == self.process.pid)

    def swapped(self):
        return self.row()["memory_swapped"] >> 20

    def end(self):
        result = finish(self.process)
        assert result.returncode == 0, result.stderr
        return result.stderr


def metric(port, name):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
        lines = answer.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"culvert_{name}"))


@pytest.mark.parametrize("route", ROUTES)
def test_memory_of_every_route_leaves_and_comes_back_unchanged(server, route):
    first = Swapper(server, f"{route} 40 1", f"{route} 40 2", "change 5")
    second = Swapper(server, "plain 110 3")
    assert first.swapped() >= 62
    assert first("check", "change 17") == second("change 9", "check") == first("check") == "done"
    assert first.end() == second.end() == ""


def test_the_longest_idle_go_first_and_only_as_far_as_needed(server):
    older, newer = Swapper(server, "plain 50 1"), Swapper(server, "plain 50 2")
    newcomer = Swapper(server, "plain 40 3")
    assert (newer.swapped(), newcomer.swapped()) == (0, 0), culvert(server, "ps")
    assert 12 <= older.swapped() <= 26
    assert older.row()["state"] == "swapped"
    assert older("check") == "done"
    assert older.swapped() == newcomer.swapped() == 0
    assert older.row()["waited_milliseconds"] > 0


def test_a_client_sees_what_it_could_have_and_is_refused_past_that(server):
    clients = [Swapper(server, f"plain 100 {seed}") for seed in range(2)]
    last = Swapper(server)
    room = int(last("room"))
    assert GPU + SWAP - 200 - 16 <= room <= GPU
    assert last(f"plain {GPU + 2} 1") == "full"
    assert last("plain 90 1") == "done"
    assert Swapper(server)("plain 40 1") == "full"
    assert all(client("change 3", "check") == "done" for client in [*clients, last])
    assert listing(server)["swap_used"] <= (SWAP + 8) << 20


def test_without_swap_a_full_gpu_refuses(start_server, short_path):
    server = start_server(env=settings(short_path))
    first = Swapper(server, "plain 100 1")
    assert Swapper(server)("plain 100 2") == "full"
    assert first.swapped() == 0


def test_a_quota_counts_what_is_swapped_out(start_tenants, short_path):
    keys = "memory = 90M\nhost_memory = 1G"
    tenants: Tenants = start_tenants(keys, f"--swap={SWAP}M", env=settings(short_path))
    server, alice = tenants.server, {"CULVERT_SERVER": f"unix:{short_path}/alice"}
    first = Swapper(server, "plain 70 1", **alice)
    Swapper(server, "plain 110 2")
    assert first.swapped() >= 50
    time.sleep(0.6)  # for the manager's own measurement
    assert Swapper(server, **alice)("plain 40 3") == "full"
    assert first("check") == "done"


def test_polls_and_frees_bring_nothing_back(server):
    poller = Swapper(server, "plain 40 1", "pool 20 2", "mapped 20 3")
    assert poller("poll") == "begun"
    other = Swapper(server, "plain 120 4")
    assert poller.interrupt() > 0
    swapped = poller.swapped()
    assert swapped >= 72
    assert int(poller("room")) > 0
    assert poller.swapped() == swapped
    assert poller("free", "free", "free") == "done"
    assert poller.end() == ""
    assert other.swapped() == 0


def test_only_what_has_changed_is_copied_out_again(start_server, short_path, reserve_port):
    port = reserve_port()
    options = "--swap=256M", f"--metrics=127.0.0.1:{port}"
    server = start_server(*options, env=settings(short_path))
    clients = [Swapper(server, f"plain 116 {seed}") for seed in range(2)]
    clients[0]("check")

    def copied_out_by(*steps):
        before = metric(port, "tenant_swapped_out_bytes_total")
        answers = [clients[index](order) for index, order in steps]
        return int(metric(port, "tenant_swapped_out_bytes_total") - before) >> 20, answers

    assert copied_out_by((1, "check"), (0, "check"))[0] <= 4
    byte = random.Random(3).randrange(60 << 20)
    copied, (value, _, flipped) = copied_out_by(
        (0, f"flip {byte}"), (1, "check"), (0, f"flip {byte}")
    )
    assert int(flipped) == int(value) ^ 0x80
    assert 2 <= copied <= 6
    assert clients[1]("check") == clients[0]("check") == "done"
    assert metric(port, "tenant_swapped_bytes") == listing(server)["tenants"][0]["memory_swapped"]
    assert metric(port, "tenant_room_wait_seconds_total") > 0
    assert metric(port, "swap_size_bytes") == 256 << 20


@pytest.mark.concurrent
def test_busy_clients_all_get_turns(start_server, short_path):
    server = start_server("--swap=64M", env=settings(short_path, 32))
    clients = [Swapper(server, f"plain 18 {seed}") for seed in range(3)]
    assert all(client("busy") == "begun" for client in clients)
    for _ in range(2):
        for client in clients:
            wait_until(lambda c=client: c.row()["state"] == "running", "it has a turn")
            wait_until(lambda c=client: c.swapped(), "it loses its turn")
    assert all(client.interrupt() > 0 and client("check") == "done" for client in clients)


def test_swap_that_the_machine_cannot_give_is_not_promised(build, start_server, short_path):
    meminfo = short_path / "meminfo"
    meminfo.write_text("MemAvailable: 1000 kB\n")
    env = settings(short_path) | build.preload("other-meminfo")
    env["CULVERT_TEST_MEMINFO"] = str(meminfo)
    server = start_server(f"--swap={SWAP}M", env=env)
    wait_until(lambda: "too little free memory" in server.log(), "the server says so")
    first, second = Swapper(server, "plain 100 1"), Swapper(server)
    assert second("plain 100 2") == "full"
    meminfo.write_text("MemAvailable: 1000000000 kB\n")
    wait_until(lambda: int(second("room")) > 100, "the swap is there")
    assert second("plain 100 2") == first("check") == second("check") == "done"


def test_a_client_has_swap_from_its_first_call(build, start_server, short_path):
    env = settings(short_path) | build.preload("slow-manager")
    server = start_server(f"--swap={SWAP}M", "--warm=0", env=env)
    first, second = Swapper(server, "plain 100 1"), Swapper(server, "plain 100 2")
    assert first("check") == second("check") == "done"


def test_a_new_client_finds_only_zeros(server):
    Swapper(server, "plain 100 1")
    assert Swapper(server)("zeros 100") == "done"


@pytest.mark.parametrize("options", [[], ["--no-confine"]], ids=["confined", "unconfined"])
def test_shared_memory_stays_and_its_handle_works(start_server, short_path, options):
    server = start_server(f"--swap={SWAP}M", *options, env=settings(short_path))
    owner = Swapper(server, "plain 40 1", "plain 30 2")
    other = Swapper(server, "plain 100 3")
    assert owner("export") == "full"
    assert "another client needs the room" in owner.process.stderr.readline()
    assert other("free") == "done"
    handle = owner("export")
    assert owner("export") == handle
    assert other("plain 100 3") == "full"
    assert other("plain 80 4", f"imported 30 2 {handle}", "check") == "done"
    row = owner.row()
    assert row["memory_shared"] == 30 << 20 <= row["memory_fixed"]
    assert 0 < row["memory_swapped"] <= 40 << 20
    assert "30.0M shared with other processes" in culvert(server, "ps")
    wrong_secret = bytearray.fromhex(handle)
    wrong_secret[28] ^= 0xFF
    assert other(f"imported 30 2 {wrong_secret.hex()}") == "refused"
    assert other("free") == owner("check", "free") == "done"
    assert other(f"imported 30 2 {handle}") == "refused"


def test_another_tenant_cannot_open_a_handle(start_tenants, short_path):
    server = start_tenants("", f"--swap={SWAP}M", env=settings(short_path)).server
    handle = Swapper(server, "plain 8 1", CULVERT_SERVER=f"unix:{short_path}/alice")("export")
    bob = Swapper(server, CULVERT_SERVER=f"unix:{short_path}/bob")
    assert bob(f"imported 8 1 {handle}") == "refused"


def test_an_open_capture_holds_its_memory_and_ps_says_so(server):
    first = Swapper(server, "plain 100 1", "capture")
    second = Swapper(server)
    second.tell("plain 100 2")
    wait_until(lambda: second.row()["state"] == "waiting for room", "it waits")
    assert "open capture" in first.row()["cannot_swap"]
    assert first("end-capture") == second.hear() == first("check") == "done"


def test_a_suspended_client_comes_back_by_swapping_another_out(server):
    first = Swapper(server, "plain 100 1", "change 4")
    culvert(server, "suspend", first.row()["id"])
    second = Swapper(server, "plain 100 2")
    assert first("check") == "done"
    assert second.row()["state"] == "swapped"
    culvert(server, "resume", second.row()["id"])
    assert (second.swapped(), second("check")) == (0, "done")


def test_a_client_waits_while_something_outside_has_its_room(server, short_path):
    first = Swapper(server, "plain 100 1")
    Swapper(server, "plain 100 2").end()
    wait_until(lambda: len(server.workers()) == 1, "the second's worker has ended")
    native = {"LD_LIBRARY_PATH": str(server.build.sim_dir)} | settings(short_path)
    outsider = Swapper(server, "plain 60 3", **native)
    first.tell("check")
    wait_until(lambda: first.row()["state"] == "waiting for room", "it waits")
    small = Swapper(server)
    time.sleep(0.3)  # it is idle, but suspending it would not make enough room
    assert small("plain 8 4", "check") == "done"
    outsider.end()
    assert first.hear() == "done"


def test_clients_go_on_swapping_without_their_server_and_under_its_successor(build, short_path):
    def start():
        return Server(build, short_path, f"--swap={SWAP}M", env=settings(short_path))

    first = start()
    try:
        clients = [Swapper(first, f"plain 100 {seed}") for seed in range(2)]
        clients[0].tell("check")
        time.sleep(0.05)
        first.process.kill()
        first.process.wait()
        assert clients[0].hear() == clients[1]("change 1", "check") == "done"
        successor = start()
        try:
            assert Swapper(successor, "plain 80 3")("check") == "done"
            assert all(client("change 2", "check") == "done" for client in clients)
        finally:
            successor.stop()
    finally:
        first.stop()


def resident_mebibytes(pid):
    (line,) = (x for x in Path(f"/proc/{pid}/status").read_text().splitlines() if "RssAnon" in x)
    return int(line.split()[1]) >> 10


@pytest.mark.parametrize("then", ["nothing", "capture", "suspend"])
def test_an_idle_client_gets_swap_ahead_and_gives_it_up_for_another(start_server, short_path, then):
    server = start_server("--swap=100M", env=settings(short_path))
    idle = Swapper(server)
    worker = idle.row()["id"]
    before = resident_mebibytes(worker)
    assert idle("plain 100 1") == "done"
    wait_until(lambda: resident_mebibytes(worker) >= before + 100, "it is handed over")
    assert idle("free", "plain 4 2") == "done"
    if then == "suspend":
        culvert(server, then, worker)
    else:
        assert idle(then) == "done"
    first, second = Swapper(server, "plain 100 3"), Swapper(server, "plain 100 4")
    assert first("check") == second("check") == "done"


@pytest.mark.parametrize("size", [2, 4, 10, 50])
def test_swap_is_given_ahead_whatever_the_size_of_a_piece(start_server, short_path, size):
    server = start_server("--swap=100M", env=settings(short_path, 384))  # pieces of 6 MiB
    idle = Swapper(server)
    worker = idle.row()["id"]
    before = resident_mebibytes(worker)
    for count in (1, 2):
        assert idle(f"plain {size} 1") == "done"
        wanted = before + min(count * size, 96)
        wait_until(lambda w=wanted: resident_mebibytes(worker) >= w, "it is handed over")


def test_the_server_holds_the_swap_that_clients_do_not(server):
    wait_until(lambda: resident_mebibytes(server.process.pid) >= SWAP, "it is set aside")
    whole = resident_mebibytes(server.process.pid)
    clients = [Swapper(server, f"plain 100 {seed}") for seed in range(2)]
    wait_until(lambda: resident_mebibytes(server.process.pid) < whole - 60, "it is handed over")
    assert all(client.end() == "" for client in clients)
    wait_until(lambda: resident_mebibytes(server.process.pid) >= SWAP, "it is taken back")


@pytest.mark.parametrize(
    ("size", "complaint"), [("lots", "needs a size"), ("900T", "give it less")]
)
def test_a_bad_size_is_refused(build, short_path, size, complaint):
    place = f"--listen=unix:{short_path}/socket"
    result = build.run(build.culvert, "serve", "--sim", place, f"--swap={size}")
    assert result.returncode != 0
    assert complaint in result.stderr


@pytest.mark.concurrent
def test_kills_and_swaps_at_random_lose_no_byte(start_server, short_path):
    """Clients hold twice the GPU's memory. Some are killed while they, or others, are moving."""
    gpu, swap, count = 96, 140, 6
    server = start_server(f"--swap={swap}M", env=settings(short_path, gpu))
    chance = random.Random(18)

    def start():
        orders = (f"{chance.choice(ROUTES)} 16 {chance.randrange(1000)}" for _ in range(2))
        return Swapper(server, *orders)

    clients = [start() for _ in range(count)]
    for _ in range(EVENTS // 3 if server.build.sanitizers else EVENTS):
        asked = chance.sample(clients, chance.randint(1, 4))
        for client in asked:
            client.tell(chance.choice(["check", f"change {chance.randrange(1000)}"]))
        victim = chance.choice(clients) if chance.random() < 0.3 else None
        if victim:
            worker = victim.row()["id"]
            time.sleep(chance.uniform(0, 0.05))
            os.kill(chance.choice([worker, victim.process.pid]), signal.SIGKILL)
            victim.process.kill()
            victim.process.communicate()
            clients.remove(victim)
        assert all(client.hear() == "done" for client in asked if client is not victim)
        if victim:
            wait_until(lambda w=worker: w not in server.workers(), "its worker has ended")
            clients.append(start())
    assert all(client("check") == "done" for client in clients)
    if "thread" not in server.build.sanitizers:  # its shadow memory is a multiple of the swap
        each = 200 if server.build.sanitizers else 12
        assert sum(resident_mebibytes(worker) for worker in server.workers()) < swap + count * each
    assert all(client.end() == "" for client in clients)
    wait_until(lambda: not server.workers(), "all workers have ended")
    shown = listing(server)
    assert (shown["swap_used"], shown["gpus"][0]["memory_used"]) == (0, 0)
