"""A client and a server in two network namespaces, and what the network does to them."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

import pytest
from harness import ROOT, assert_passes_silently, await_log, finish, wait_until
from namespaces import ADDRESSES, Network
from relay import Relay
from tls_server import TlsServer

IPV4, IPV6 = ADDRESSES["server"]
CLIENT = ADDRESSES["client"][0]
CUTS = 200
SECRET, FINGERPRINT = 1, 2  # among the parts of a token
IMPATIENT = {"CULVERT_CONNECT_TIMEOUT": "200ms"}
SAY_NOTHING = "import socket, sys; socket.create_connection(sys.argv[1:]).makefile('rb').read()"


class Site:
    """Starts servers on one side of a network, and relays and clients on the other."""

    def __init__(self, build, folder, cleanup):
        self.build, self._folder, self._cleanup = build, folder, cleanup
        self.network = Network(cleanup)

    def serve(self, *options, host=IPV4, env=None):
        folder, inside = Path(tempfile.mkdtemp(dir=self._folder)), self.network.server.inside
        self.server = TlsServer(self.build, folder, *options, host=host, inside=inside, env=env)
        return self._cleanup.enter_context(self.server)

    def relay(self, *options):
        inside = self.network.client.inside
        relay = Relay(self.build, self.server.endpoint, *options, inside=inside)
        return self._cleanup.enter_context(relay)

    def start(self, *command, via=None, token=None, env=None):
        settings = self.server.client_environment(via and via.address, token) | (env or {})
        words = [f"{name}={value}" for name, value in settings.items()]
        return self.build.start(*self.network.client.inside, "env", *words, *command)

    def start_until(self, first_line, program, *arguments, **how):
        client = self.start(self.build.program(program), *arguments, **how)
        assert client.stdout.readline() == first_line + "\n", finish(client).stderr
        return client

    def start_chain(self, seed=1, **how):
        return self.start_until("started", "chain", seed, **how)

    def assert_chain_is_right(self, client, seed=1):
        """Ends it, and compares it with as many rounds directly on the simulator."""
        result = finish(client)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr + self.server.log()
        rounds = result.stdout.split()[0]
        direct = self.build.run_on_simulator(self.build.program("chain"), seed, rounds)
        assert direct.stdout == "started\n" + result.stdout

    def session_processes(self):
        """The server's processes that hold a client's channels: its worker and its gateway."""

        def has_channels(pid):
            with contextlib.suppress(OSError):
                return "culvert-channel" in Path(f"/proc/{pid}/maps").read_text()

        return set(filter(has_channels, self.network.server.processes()))

    def refusal(self, **how):
        """Checks that cuInit fails each time, and returns the one line that says why."""
        result = finish(self.start(self.build.program("cases"), "print_result_of_init", **how))
        first, second = map(int, result.stdout.split())
        assert first == second != 0
        assert not self.session_processes()
        (line,) = result.stderr.splitlines()
        return line


@pytest.fixture
def site(build, short_path):
    with contextlib.ExitStack() as cleanup:
        yield Site(build, short_path, cleanup)


@pytest.mark.parametrize(
    "seed, mean_bytes, strands",
    [pytest.param(1, 30_000, 8, marks=pytest.mark.concurrent), (2, 400_000, 4)],
)
def test_cuts_leave_a_computation_unchanged(site, seed, mean_bytes, strands):
    """Cuts that come often fall among calls and handshakes, and rarer ones inside large copies."""
    settings = {"CULVERT_STRANDS": str(strands)}
    site.serve(env=settings)
    relay = site.relay("--seed", seed)
    client = site.start_chain(seed, via=relay, env=settings)
    relay.command(f"cut-every {mean_bytes}")
    for count in range(1, CUTS + 1):
        wait_until(lambda n=count: len(relay.cuts) >= n or client.poll() is not None, "a cut falls")
    assert client.poll() is None, finish(client).stderr
    relay.command("cut-every 0")
    assert {cut.split()[2] for cut in relay.cuts} == {"all", "connection"}
    site.assert_chain_is_right(client, seed)


def test_a_short_outage_is_survived(site):
    site.serve()
    client = site.start_chain()
    site.network.set_link("down")
    time.sleep(1)
    site.network.set_link("up")
    site.assert_chain_is_right(client)


def test_a_time_of_refusals_is_survived(site):
    site.serve()
    relay = site.relay()
    client = site.start_chain(via=relay)
    relay.command("refuse 0.5")
    assert len(relay.cuts) == 1
    site.assert_chain_is_right(client)


def test_a_long_outage_ends_the_session_on_both_sides(site):
    server = site.serve("--grace", "2s")
    client = site.start_until("ready", "cases", "lose_the_worker_while_waiting")
    session = site.session_processes()
    assert len(session) == 2
    site.network.set_link("down")
    result = finish(client)
    assert result.returncode == 0, result.stderr  # the actor checks that the error is sticky
    (line,) = result.stderr.splitlines()
    assert server.endpoint in line and "lost for 2 seconds" in line
    wait_until(lambda: not session & site.network.server.processes(), "the session's end")
    wait_until(lambda: not site.network.client.processes(), "the client's gateway ends")
    site.network.set_link("up")
    site.assert_chain_is_right(site.start_chain())


def test_a_session_resumes_through_a_new_manager(site):
    server = site.serve()
    relay = site.relay()
    client = site.start_chain(via=relay)
    server.process.kill()
    server.process.wait()
    server.start()
    relay.command("cut-all")
    assert len(relay.cuts) == 1
    site.assert_chain_is_right(client)


def test_ipv6(site):
    site.network.add_ipv6()
    site.serve(host=f"[{IPV6}]")
    site.assert_chain_is_right(site.start_chain())


@pytest.mark.parametrize(
    "case", ["shared_memory_stays_open_until_the_last_close", "shared_events_order_two_processes"]
)
def test_two_clients_share_handles(site, case):
    site.serve()
    assert_passes_silently(finish(site.start(site.build.program("cases"), case)))


@pytest.mark.parametrize("case", ["carries_lists", "survives_threads_and_forks"])
def test_nvml(site, case):
    site.serve(env={"CULVERT_SIM_DEVICES": "2"})
    client = [sys.executable, "-W", "ignore", ROOT / "tests/nvml_client.py", case]
    assert_passes_silently(finish(site.start(*client, env=site.build.preload())))


def with_other_digit(token, part):
    parts = token.split("-")
    parts[part] = f"{int(parts[part][0], 16) ^ 1:x}{parts[part][1:]}"
    return "-".join(parts)


def test_a_wrong_token_is_refused(site):
    server = site.serve()
    assert "token is unknown" in site.refusal(token=with_other_digit(server.token, SECRET))
    wait_until(lambda: f"refused {CLIENT}" in server.log(), "the server names the client")


def test_a_wrong_fingerprint_is_refused(site):
    server = site.serve()
    line = site.refusal(token=with_other_digit(server.token, FINGERPRINT))
    assert "does not match the fingerprint" in line
    wait_until(lambda: "fingerprint" in server.log(), "the server names the cause")


def test_a_revoked_token_is_refused(site):
    server = site.serve()
    other = server.tokens("create", "other")
    server.tokens("revoke", "tenant")
    assert "was revoked" in site.refusal()
    assert_passes_silently(finish(site.start(site.build.program("chain"), 1, 1, token=other)))


def test_a_silent_server_is_given_up(site):
    site.serve()
    relay = site.relay()
    relay.command("silence 1000")
    assert "did not answer within 0.2 s" in site.refusal(via=relay, env=IMPATIENT)


def test_a_silent_client_is_dropped(site):
    server = site.serve(env=IMPATIENT)
    say_nothing = [sys.executable, "-c", SAY_NOTHING, *server.endpoint.split(":")]
    assert_passes_silently(finish(site.start(*say_nothing)))
    await_log(server, rf"refused {CLIENT}:\d+: it was silent")
    assert site.network.server.processes() == {server.process.pid}
