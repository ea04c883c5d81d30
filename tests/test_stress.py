"""Crowds and kills, which harm nobody else and leak nothing. Sanitizers get smaller counts."""

import collections
import random
import signal
import time

import pytest
from family import role_of
from harness import PATIENCE, wait_until
from site_under_stress import GIB, MIB, SEED, site_starter

start_site = pytest.fixture(site_starter)

CALL_FAILED = 10  # the exit status of checked-work
OUT_OF_MEMORY = 2
QUOTA, SLOTS = 12 * GIB, 32


def test_a_crowd_of_clients_is_served_at_once(build, start_site):
    count = 16 if build.sanitizers else 256
    site = start_site()
    before = site.settle_after_use()
    clients = [site.start(remote=i % 8 == 0) for i in range(count)]
    for client in clients:
        site.await_ready(client)
    assert [role_of(pid) for pid in site.family.members()].count("worker") == count
    for client in clients:
        print(file=client.stdin, flush=True)
    for client in clients:
        site.assert_finishes_well(client)
    assert site.settle() == before
    site.stop()


class Massacre:
    """Keeps a few clients starting and working, and kills them and what serves them."""

    CLIENTS = 4

    def __init__(self, site):
        self.site, self.dice = site, random.Random(SEED)
        self.spared = site.family.members()
        self.clients, self.kills = [], collections.Counter()

    def collect(self, client):
        result = self.site.finish(client)
        assert result.returncode in (0, CALL_FAILED, -signal.SIGKILL), result.stderr
        self.clients.remove(client)

    def replenish(self):
        for client in [client for client in self.clients if client.poll() is not None]:
            self.collect(client)
        while len(self.clients) < self.CLIENTS:
            size = self.dice.randint(1, 16) * MIB
            self.clients.append(self.site.start(self.dice.random() < 0.5, size, "busy"))

    def kill_one(self, role):
        if role == "manager":
            self.site.restart_manager()
            return True
        if role == "client":
            pids = [client.pid for client in self.clients if client.poll() is None]
        else:
            pids = [pid for pid in self.site.family.members() - self.spared if role_of(pid) == role]
        return bool(pids) and self.site.family.kill(self.dice.choice(sorted(pids)))

    def run(self, count, weights):
        goal = self.kills.total() + count
        deadline = time.monotonic() + PATIENCE
        while self.kills.total() < goal:
            assert time.monotonic() < deadline, "nothing is left to kill"
            self.replenish()
            time.sleep(self.dice.expovariate(100) * (5 if self.site.build.sanitizers else 1))
            (role,) = self.dice.choices(list(weights), list(weights.values()))
            if self.kill_one(role):
                self.kills[role] += 1
                deadline = time.monotonic() + PATIENCE

    def end(self):
        while self.clients:
            self.collect(self.clients[0])


def assert_has_all_its_quota(site, room):
    whole = site.start(size=room)
    assert site.await_ready(whole) == room
    beyond = site.finish(site.start(size=4 * MIB))
    assert beyond.returncode == CALL_FAILED and f"gave {OUT_OF_MEMORY}" in beyond.stderr
    site.assert_finishes_well(whole)
    site.settle()


def assert_has_all_its_slots(site):
    clients = [site.running() for _ in range(SLOTS)]
    assert "cuInit(0) gave" in site.finish(site.start()).stderr
    for client in clients:
        site.assert_finishes_well(client)


def test_kills_harm_no_bystander_and_leak_nothing(build, start_site):
    count = 40 if build.sanitizers else 1000
    # A far gateway whose near one was killed holds its worker for as long as the grace.
    site = start_site(f"memory = {QUOTA}\npinned = 1g\nclients = {SLOTS}\n", grace="8s")
    first = site.start()
    room = site.await_ready(first)
    assert QUOTA - GIB < room <= QUOTA
    site.assert_finishes_well(first)
    before = site.settle_after_use()

    bystanders = site.bystanders()
    massacre = Massacre(site)
    weights = {"client": 8, "worker": 8, "server-side": 3, "client-side": 1}
    massacre.run(count * 8 // 10 - 1, weights | {"manager": 2})
    massacre.run(1, {"manager": 1})
    massacre.run(count * 2 // 10, weights)  # so that one manager has time to leak
    massacre.end()
    print(massacre.kills)
    assert build.sanitizers or massacre.kills.keys() == {*weights, "manager"}
    for client in bystanders:
        site.assert_finishes_well(client)

    assert site.settle() == before
    assert_has_all_its_quota(site, room)
    assert_has_all_its_slots(site)
    assert site.settle() == before
    site.stop()


def test_a_restarted_manager_counts_the_running_clients(start_site):
    site = start_site("memory = 4g\nclients = 2\n")
    first = site.running(remote=True, size=2 * GIB)
    second = site.running(mode="busy")
    site.restart_manager()
    assert "cuInit(0) gave" in site.finish(site.start()).stderr
    others = site.family.members()
    site.assert_finishes_well(second)
    wait_until(lambda: len(site.family.members()) == len(others) - 2, "its worker has ended")
    assert f"gave {OUT_OF_MEMORY}" in site.finish(site.start(size=3 * GIB)).stderr
    site.assert_finishes_well(first)
    site.settle()
    site.assert_finishes_well(site.running(size=3 * GIB))
    site.stop()
