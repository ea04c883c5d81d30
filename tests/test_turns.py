"""Compute shares, end to end. unit/timeslice.c and bench/shares.py test how well they hold."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest
from harness import PATIENCE, ROOT, Server, assert_passes_silently, finish, wait_until

pytestmark = pytest.mark.concurrent

DEVICES = {"CULVERT_SIM_DEVICES": "2"}
IN_ORDER = {"CUDA_VISIBLE_DEVICES": "0,1"}  # or each would go to a GPU of its own

LONG_US = 6000  # a kernel that keeps the GPU busy even while its program lacks a core

# Work that waits for the program or another process, captures, faults and contexts that end.
CASES = [
    "a_stream_wait_holds_up_no_other_thread",
    "a_blocked_host_function_holds_only_its_stream",
    "stream_memory_operations_wait_and_write",
    "shared_events_order_two_processes",
    "an_event_draws_other_threads_streams_into_a_capture",
    "a_forbidden_call_ends_the_capture_and_nothing_else",
    "threads_keep_their_stream_and_capture_over_pauses",
    "a_context_that_other_threads_destroy_says_so",
    "a_reset_spares_other_contexts_and_the_count",
    "a_fault_sticks_for_all_threads",
    "threads_use_a_device_each",
    "threads_mix_copies_fills_and_kernels",
    "a_program_may_exit_with_work_queued",
]


class Load:
    """A process that launches kernels for ever, and counts those that have ended."""

    def __init__(
        self,
        server,
        tenant,
        microseconds=1000,
        nodes=0,
        waits=0,
        threads=1,
        pause=0,
        work="kernel",
        env=None,
    ):
        before = server.workers()
        program = server.build.root / "bench/share-load"
        settings = {"CULVERT_SERVER": server.tenants[tenant], "CULVERT_SPIN": "0"}
        settings |= env or IN_ORDER
        self.process = server.start(
            program, microseconds, nodes, waits, threads, pause, work, env=settings
        )
        self.tell("warm")
        self.workers = server.workers() - before
        # Once the manager answers, it rules this worker. Until then a load could queue minutes
        # of work, since the simulator's queues have no limit.
        assert server.build.run(server.build.culvert, "ps", env=settings).returncode == 0

    def tell(self, word):
        print(word, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, self.process.stderr.read()
        return int(answer.split()[0])

    def advance(self, kernels):
        goal = self.tell("count") + kernels
        wait_until(lambda: self.tell("count") >= goal, f"{kernels} more kernels have ended")

    def signal_worker(self, number):
        (worker,) = self.workers
        os.kill(worker, number)


@pytest.fixture
def shared(start_server, short_path):
    """A server on which `heavy` has fifty times the share of `light` and of `peer`."""
    shares = {"heavy": 50, "light": 1, "peer": 1}
    config = short_path / "tenants.ini"
    config.write_text(
        "".join(f"[tenant {n}]\nsocket = {short_path / n}\nshare = {shares[n]}\n" for n in shares)
    )
    addresses = {name: f"unix:{short_path / name}" for name in shares}
    options = [f"--config={config}", *(f"--listen={address}" for address in addresses.values())]
    server = start_server(*options, env=DEVICES)
    wait_until(lambda: all((short_path / name).exists() for name in shares), "all sockets exist")
    server.tenants = addresses
    server.options = options
    return server


def contend(*loads):
    for load in loads:
        load.tell("go")
    return loads


def kernels_during(load, other, kernels):
    """How many of the load's kernels end while that many of the other's do."""
    before = load.tell("count")
    other.advance(kernels)
    return load.tell("count") - before


def contend_with_waits(server):
    return contend(*(Load(server, tenant, LONG_US, waits=1) for tenant in ("heavy", "light")))


def wait_until_held_back(load, other):
    wait_until(lambda: kernels_during(load, other, 90) < 30, "the small share is held back")


# The simulator runs all processes side by side, so without turns both would count alike.
@pytest.mark.parametrize(
    "kind", [{}, {"nodes": 5}, {"waits": 1}, {"threads": 3}], ids=lambda kind: "".join(kind)
)
def test_a_small_share_is_held_back(shared, kind):
    heavy, light = contend(Load(shared, "heavy"), Load(shared, "light", **kind))
    assert kernels_during(light, heavy, 500) < 250
    assert_passes_silently(finish(heavy.process))
    light.advance(200)


@pytest.mark.parametrize("work", ["copy", "box", "fill"])
def test_copies_and_fills_take_turns(shared, work):
    heavy, light = contend(Load(shared, "heavy"), Load(shared, "light", 8, work=work))
    wait_until(lambda: kernels_during(light, heavy, 300) < 30, "the small share is held back")
    assert_passes_silently(finish(heavy.process))
    light.advance(100)


@pytest.mark.parametrize("rival", ["heavy", "peer"])
def test_a_light_tenant_does_not_wait_beside_a_busy_one(shared, rival):
    light = Load(shared, "light", 20, waits=1, pause=1000)
    _, busy = contend(light, Load(shared, rival, LONG_US))
    wait_until(lambda: kernels_during(light, busy, 100) > 80, "it runs beside the other")


def test_tenants_on_different_gpus_take_no_turns(shared):
    elsewhere = {"CUDA_VISIBLE_DEVICES": "1"}
    heavy = Load(shared, "heavy", waits=1)
    light = Load(shared, "light", waits=1, env=elsewhere)
    contend(heavy, light)
    assert kernels_during(heavy, light, 300) < 3000


def test_an_idle_tenant_holds_nobody_back(shared):
    Load(shared, "heavy")
    (light,) = contend(Load(shared, "light"))
    light.advance(300)


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_lost_worker_stalls_nobody(shared, number):
    heavy, light = contend(Load(shared, "heavy"), Load(shared, "light"))
    heavy.advance(20)
    heavy.signal_worker(number)
    try:
        light.advance(PATIENCE * 25)  # more than its share would give in time
    finally:
        if number == signal.SIGSTOP:
            heavy.signal_worker(signal.SIGCONT)
    if number == signal.SIGSTOP:
        assert kernels_during(light, heavy, 500) < 250


def test_workers_run_freely_while_the_manager_is_silent(shared):
    heavy, light = contend_with_waits(shared)
    heavy.advance(20)
    shared.process.send_signal(signal.SIGSTOP)
    try:
        light.advance(50)
        heavy.advance(50)
    finally:
        shared.process.send_signal(signal.SIGCONT)
    wait_until_held_back(light, heavy)


def test_a_new_manager_takes_the_turns_over(shared):
    heavy, light = contend_with_waits(shared)
    shared.process.kill()
    shared.process.wait()
    successor = Server(shared.build, shared.socket.parent, *shared.options, env=DEVICES)
    try:
        wait_until_held_back(light, heavy)
        for load in (heavy, light):
            assert_passes_silently(finish(load.process))
    finally:
        successor.stop()


def switches_of(pid):
    statuses = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    return sum(int(n) for text in statuses for n in re.findall(r"ctxt_switches:\s+(\d+)", text))


def test_one_busy_tenant_leaves_the_manager_asleep(shared):
    if "thread" in shared.build.sanitizers:
        pytest.skip("the sanitizer's own thread wakes")
    first, _ = contend(Load(shared, "light", waits=1), Load(shared, "light", waits=1))

    def sleeps_through_work():
        before = switches_of(shared.process.pid)
        first.advance(150)
        return switches_of(shared.process.pid) == before

    wait_until(sleeps_through_work, "the manager sleeps")


def test_programs_behave_the_same_in_a_contest(shared):
    (peer,) = contend(Load(shared, "peer", microseconds=500))
    light = {"CULVERT_SERVER": shared.tenants["light"], **IN_ORDER}
    for case in CASES:
        assert_passes_silently(shared.run(shared.build.program("cases"), case, env=light))
    peer.advance(10)


def test_a_kernel_may_wait_for_a_later_launch(shared):
    (peer,) = contend(Load(shared, "peer"))
    light = {"CULVERT_SERVER": shared.tenants["light"], **IN_ORDER}
    assert_passes_silently(shared.run(shared.build.program("later-launch"), env=light))
    peer.advance(10)


def test_a_suspended_client_sits_a_contest_out(shared):
    light = Load(shared, "light", waits=1)
    (worker,) = light.workers
    operate = [shared.build.culvert, "suspend", "--server", shared.tenants["light"], worker]
    assert shared.build.run(*operate).returncode == 0
    (peer,) = contend(Load(shared, "peer", waits=1))
    peer.advance(100)
    contend(light)
    light.advance(100)


def test_the_benchmark_reports_each_scenario(build):
    programs = ["--culvert", build.culvert, "--load", build.root / "bench/share-load"]
    result = build.run(sys.executable, ROOT / "bench/shares.py", "--sim", *programs, "short:0.3")
    assert result.returncode == 0, result.stderr
    assert re.search(r"^short +[\d.]+% +[\d.]+% ", result.stdout, re.M)


def test_the_neighbours_benchmark_compares_with_native(build):
    options = "--sim", "--build", build.root, "--seconds=0.2", "beside-weighty"
    result = build.run(sys.executable, ROOT / "bench/neighbours.py", *options)
    assert result.returncode == 0, result.stderr
    assert re.search(r"^beside-weighty( +[\d.]+){5}$", result.stdout, re.M)
