"""The relay of the benchmarks and the network tests. Its times are checked only from below."""

import contextlib
import random
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PATIENCE
from relay import Relay

pytestmark = pytest.mark.concurrent


@pytest.fixture
def start_relay(build):
    """Returns a relay, and a function that gives both ends of a new connection through it."""
    with contextlib.ExitStack() as cleanup:

        def start(*options):
            listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.settimeout(PATIENCE)
            upstream = f"127.0.0.1:{listener.getsockname()[1]}"
            relay = cleanup.enter_context(Relay(build, upstream, *options))

            def connect():
                near = socket.create_connection(("127.0.0.1", relay.port), PATIENCE)
                far = listener.accept()[0]
                far.settimeout(PATIENCE)
                return cleanup.enter_context(near), cleanup.enter_context(far)

            return relay, connect

        yield start


def carry(source, target, data):
    """Returns what arrives before the connection ends or is reset."""

    def send():
        with contextlib.suppress(OSError):
            source.sendall(data)
            source.shutdown(socket.SHUT_WR)

    arrived = bytearray()
    with ThreadPoolExecutor(1) as pool, contextlib.suppress(ConnectionResetError):
        pool.submit(send)
        while piece := target.recv(1 << 20):
            arrived += piece
    return arrived


def assert_reset(end):
    with pytest.raises(ConnectionResetError):
        end.recv(1)


@pytest.mark.parametrize("rtt", [0, 3])
def test_carries_every_byte_of_several_connections_both_ways(start_relay, rtt):
    _, connect = start_relay("--rtt", rtt)
    dice = random.Random(rtt)
    ways = [way for pair in (connect() for _ in range(4)) for way in (pair, pair[::-1])]
    loads = [dice.randbytes(size) for size in (0, 1, 999, 1 << 15, 1 << 18, 3 << 20, 9 << 20, 5)]
    with ThreadPoolExecutor(len(ways)) as pool:
        assert list(pool.map(carry, *zip(*ways, strict=True), loads)) == loads


def test_delays_each_way_by_half_the_round_trip(start_relay):
    near, far = start_relay("--rtt", 40)[1]()
    for source, target in (near, far), (far, near):
        start = time.monotonic()
        source.send(b"x")
        assert target.recv(1) == b"x"
        assert time.monotonic() - start >= 0.02


def test_connections_share_the_cap(start_relay):
    _, connect = start_relay("--mbit", 80)
    pairs, load = [connect(), connect()], bytes(1_000_000)
    start = time.monotonic()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda pair: carry(*pair, load), pairs)) == [load, load]
    assert time.monotonic() - start >= 0.2


def test_a_seed_decides_where_cuts_fall(start_relay):
    load = random.Random(0).randbytes(20_000)

    def lengths(seed):
        relay, connect = start_relay("--cut-every", 5000, "--seed", seed)
        arrivals = [carry(*connect(), load) for _ in range(5)]
        assert all(load.startswith(arrived) for arrived in arrivals)
        relay.command("cut-every 0")
        assert len(relay.cuts) == 5
        assert carry(*connect(), load) == load
        return [len(arrived) for arrived in arrivals]

    assert lengths(1) == lengths(1) != lengths(2)


def test_cuts_on_command(start_relay):
    relay, connect = start_relay()
    relay.command("cut-all")
    pairs = [connect() for _ in range(3)]
    relay.command("cut-one")
    (cut,) = relay.cuts
    for end in pairs.pop(int(cut.removeprefix("cut 1: connection ")) - 1):
        assert_reset(end)
    relay.command("cut-all")
    assert relay.cuts[1:] == ["cut 2: all 2 connections"]
    for end in *pairs[0], *pairs[1]:
        assert_reset(end)


def test_silence_holds_bytes_back_and_loses_none(start_relay):
    relay, connect = start_relay()
    near, far = connect()
    relay.command("silence 1000")
    near.send(b"held")
    near.shutdown(socket.SHUT_WR)
    assert select.select([far], [], [], 0.1)[0] == []
    relay.command("silence 0.05")
    assert (far.recv(9), far.recv(9)) == (b"held", b"")


def test_refuses_and_comes_back_on_the_same_port(start_relay):
    relay, connect = start_relay()
    near, _ = connect()
    relay.command("refuse 1000")
    assert_reset(near)
    with pytest.raises(ConnectionRefusedError):
        connect()
    relay.command("refuse 0")
    assert carry(*connect(), b"again") == b"again"


def test_measures_itself(build):
    options = ["--rtt", 2, "--mbit", 800, "--seconds", 0.1]
    result = build.run(build.root / "bench/relay", "--measure", *options)
    assert (result.returncode, result.stderr) == (0, "")
    metrics = {words[1]: float(words[2]) for words in map(str.split, result.stdout.splitlines())}
    assert metrics["relayed_round_trip"] >= 2
    assert metrics["relayed_streams"] <= 0.11
    assert {"plain_round_trip", "plain_stream"} <= metrics.keys()


@pytest.mark.parametrize(
    "options, cause",
    [
        ([], "give --listen and --upstream"),
        (["--measure", "--rtt", "1ms"], "--rtt takes a number from 0 to 60000, not '1ms'"),
        (["--listen", "127.0.0.1:0", "--upstream", "7000"], "write HOST:PORT"),
    ],
)
def test_names_a_mistake(build, options, cause):
    result = build.run(build.root / "bench/relay", *options)
    assert result.returncode == 2
    assert cause in result.stderr
