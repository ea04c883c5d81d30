"""Large uploads cross a slow link once, by their hash."""

import re

import pytest
from access import network_address
from relay import Relay

MIB = 1 << 20
WEIGHTS = 24 * MIB + 123
SAMPLE = 4 * MIB  # goes as it is, to measure the link


class SlowLink:
    def __init__(self, tenants, relay):
        self.tenants, self.relay = tenants, relay

    def load(self, name="alice", **env):
        """How many of the bytes that were hashed crossed, and how many were."""
        env |= {"CULVERT_SERVER": f"tls://{self.relay.address}", "CULVERT_STATS": "1"}
        program = self.tenants.build.program("cases"), "load_weights_and_batches"
        env["CULVERT_TOKEN"] = self.tenants.tokens[name]
        result = self.tenants.server.run(*program, env=env)
        assert result.returncode == 0, result.stderr
        found = re.search(r"(\d+) of (\d+) hashed bytes", result.stderr)
        return tuple(map(int, found.groups())) if found else (0, 0)

    def entries(self, name="alice"):
        return sorted((self.tenants.state / "cache" / name).glob("*.w1"))


@pytest.fixture
def start_link(build, start_tenants):
    relays = []

    def start(keys=""):
        tenants = start_tenants(keys)
        upstream = network_address(tenants.server).removeprefix("tls://")
        relays.append(Relay(build, upstream, "--mbit", "300"))
        return SlowLink(tenants, relays[-1])

    yield start
    for relay in relays:
        relay.__exit__()


def test_weights_cross_once_for_each_tenant_and_batches_are_not_kept(start_link):
    link, hashed = start_link(), WEIGHTS - SAMPLE
    assert link.load() == (hashed, hashed)
    assert sum(entry.stat().st_size for entry in link.entries()) == hashed
    assert link.tenants.row("alice")["weight_cache"] >= hashed
    assert link.load() == (0, hashed)
    assert link.load("bob") == (hashed, hashed)


def test_a_damaged_or_truncated_entry_is_sent_again(start_link):
    link = start_link()
    link.load()
    cut, flipped, *_ = (entry for entry in link.entries() if entry.stat().st_size == MIB)
    cut.chmod(0o600)
    cut.write_bytes(cut.read_bytes()[: MIB // 2])
    flipped.chmod(0o600)
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"oops")
    assert link.load()[0] == 2 * MIB
    assert link.load()[0] == 0


def test_a_model_larger_than_the_cache_keeps_its_first_parts(start_link):
    link = start_link("weights = 10M")
    _, hashed = link.load()
    kept = link.entries()
    assert 6 * MIB <= sum(entry.stat().st_size for entry in kept) <= 10 * MIB
    assert link.load()[0] <= hashed - 6 * MIB
    assert link.entries() == kept


def test_users_and_operators_can_turn_it_off_and_users_can_empty_it(start_link):
    link = start_link("weights = 0")
    link.load()
    assert link.entries() == []
    assert link.load("bob", CULVERT_WEIGHT_CACHE="off") == (0, 0)
    link.load("bob")
    assert link.entries("bob")
    assert link.load("bob", CULVERT_WEIGHT_CACHE="empty") == (0, 0)
    assert link.entries("bob") == []
    assert list((link.tenants.state / "cache/bob").glob("*.v1"))
