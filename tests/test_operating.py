"""`culvert ps`, `top`, `kill`, `suspend` and `resume`, the control protocol, and the metrics."""

import fcntl
import json
import os
import random
import re
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import termios
import threading
from http.client import HTTPConnection
from pathlib import Path

import pytest
from access import network_address, new_token
from harness import PATIENCE, ROOT, await_log, finish, wait_until

MAGIC, VERSION, CUDA, CONTROL = 0x76756C63, 2, 1, 3
LIST, ROOM, KILL, SUSPEND = 1, 2, 3, 4
MIB, GIB = 1 << 20, 1 << 30

# Takes its name from its argument, holds 64 MiB on the GPU, and evaluates each line of its input.
CLIENT = """
import ctypes, sys
from ctypes import byref, c_size_t, c_void_p
ctypes.CDLL(None).prctl(15, bytes.fromhex(sys.argv[1]))
cuda, held, out = ctypes.CDLL("libcuda.so.1"), c_size_t(), byref(c_size_t())
print(cuda.cuInit(0) or cuda.cuCtxCreate_v2(out, 0, 0)
      or cuda.cuMemAlloc_v2(byref(held), c_size_t(64 << 20)), flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""
ALLOCATE = "cuda.cuMemAlloc_v2(out, c_size_t(1))"


def start_client(server, address=None, name=b"trainer", result="0", **env):
    env = {"CULVERT_SERVER": address or server.address, **server.build.preload(), **env}
    client = server.start(sys.executable, "-c", CLIENT, name.hex(), env=env)
    assert (client.stdout.readline() == "0\n") == (result == "0"), finish(client).stderr
    return client


def evaluate(client, expression):
    print(expression, file=client.stdin, flush=True)
    return int(client.stdout.readline())


class Asker:
    """Runs commands against one address."""

    def __init__(self, build, address, **env):
        self.build, self.address, self.env = build, address, env

    def run(self, command, *words):
        words = (command, "--server", self.address, *words)
        return self.build.run(self.build.culvert, *words, env=self.env)

    def do(self, *words):
        result = self.run(*words)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def complaint(self, *words):
        result = self.run(*words)
        assert (result.returncode, result.stdout) == (1, "")
        return result.stderr

    def listing(self):
        return json.loads(self.do("ps", "--json"))

    def pids(self):
        return {row["pid"] for row in self.listing()["clients"]}

    def row(self, client):
        (row,) = (row for row in self.listing()["clients"] if row["pid"] == client.pid)
        return row


@pytest.fixture
def operator(build, server):
    return Asker(build, server.address)


@pytest.fixture
def start_shared(build, start_server, short_path):
    """Starts a server with a socket each for alice and bob. Returns it, and askers for the two."""

    def start(*options, alice="", bob="", env=None):
        folder = short_path / f"shared-{len(list(short_path.iterdir()))}"
        folder.mkdir()
        sections = {"alice": alice, "bob": bob}
        config = [f"[tenant {n}]\nsocket = {folder / n}\n{keys}\n" for n, keys in sections.items()]
        (folder / "config").write_text("".join(config))
        listens = [f"--listen=unix:{folder / name}" for name in sections]
        server = start_server("--config", folder / "config", *listens, *options, env=env)
        await_log(server, f"listening on unix:{folder / 'bob'}")
        return server, *(Asker(build, f"unix:{folder / name}") for name in sections)

    return start


def greet(address, service, inquiry=(0, 0, 0, 0), user=None):
    """Sends a hello, and returns the connection and the welcome's refusal."""
    connection, own_user = socket.socket(socket.AF_UNIX), os.geteuid()
    connection.settimeout(PATIENCE)
    os.seteuid(user or own_user)
    try:
        connection.connect(address.removeprefix("unix:"))
    finally:
        os.seteuid(own_user)
    connection.sendall(struct.pack("<4IQ4I496x8192x24x", MAGIC, VERSION, service, 0, 0, *inquiry))
    return connection, connection.recv(512)[8:].rstrip(b"\0").decode()


def inquire(address, verb, client=0, version=2, flags=0):
    return greet(address, CONTROL, (version, verb, flags, client))


def ask_as(user, address, verb, client=0):
    """The answer's refusal, and the IDs of its clients."""
    connection, _ = greet(address, CONTROL, (2, verb, 0, client), user)
    with connection, connection.makefile("rb") as stream:
        gpus, tenants, refusal = struct.unpack("<8x2I40x456s", stream.read(512))
        rows = stream.read()[gpus * 216 + tenants * 200 :]
    return refusal.rstrip(b"\0").decode(), [row[0] for row in struct.iter_unpack("<I572x", rows)]


def room_at(address):
    """Whether the server is draining, and its GPU memory, GPUs and slots for a new client."""
    connection, refusal = inquire(address, ROOM)
    with connection, connection.makefile("rb") as stream:
        assert refusal == ""
        flags, *counts, memory, gpus, slots = struct.unpack("<4x4I4xQII472x", stream.read())
    assert counts == [0, 0, 0]
    return bool(flags & 1), memory, gpus, slots


def test_ps_shows_a_client_against_its_quotas(build, start_shared):
    keys = "memory = 4g\npinned = 256m\nshare = 3\nclients = 4\ndevices = 1"
    server, alice, _ = start_shared(alice=keys, env={"CULVERT_SIM_DEVICES": "2"})
    client = start_client(server, alice.address)
    assert evaluate(client, "cuda.cuMemAllocHost_v2(out, c_size_t(8 << 20))") == 0
    row = alice.row(client)
    assert row["id"] in server.workers()
    expected = {"tenant": "alice", "command": "trainer", "address": None, "gpus": [1], "share": 3}
    expected |= {"memory_limit": 4 * GIB, "pinned_limit": 256 * MIB, "cannot_suspend": None}
    assert {key: row[key] for key in expected} == expected
    assert 64 * MIB <= row["memory_nvml"] <= row["memory"] < GIB
    assert 8 * MIB <= row["pinned"] < 256 * MIB

    listing = Asker(build, server.address).listing()
    assert (listing["version"], listing["operator"], listing["draining"]) == (1, True, False)
    assert [gpu["memory_used"] >= 64 * MIB for gpu in listing["gpus"]] == [False, True]
    (tenant,) = (tenant for tenant in listing["tenants"] if tenant["name"] == "alice")
    assert (tenant["clients"], tenant["client_limit"], tenant["memory"]) == (1, 4, row["memory"])

    heading, line = alice.do("ps").splitlines()
    assert re.fullmatch(
        rf"{row['id']} +alice +{client.pid} +trainer +local +1 +[\d.]+M/4\.0G +[\d.]+M "
        r"+[\d.]+M/256M +[\d.]+M +\d+ +3 +\d+s +(running|idle)",
        line,
    )
    assert heading.index("COMMAND") == line.index("trainer")


def test_a_tenant_sees_and_ends_only_its_own(build, start_shared):
    server, alice, bob = start_shared(bob="operator = yes")
    hers, his = start_client(server, alice.address), start_client(server, bob.address)
    listing = alice.listing()
    assert (listing["operator"], listing["gpus"]) == (False, [])
    assert [tenant["name"] for tenant in listing["tenants"]] == ["alice"]
    assert alice.pids() == {hers.pid}
    assert bob.pids() == Asker(build, server.address).pids() == {hers.pid, his.pid}

    his_id, no_id = bob.row(his)["id"], 2**31 - 1
    for verb in ("kill", "suspend", "resume"):
        about_nobody = alice.complaint(verb, no_id)
        assert alice.complaint(verb, his_id) == about_nobody.replace(str(no_id), str(his_id))
    assert "no client has the ID" in bob.complaint("kill", server.process.pid)
    assert evaluate(his, ALLOCATE) == 0

    her_id = alice.row(hers)["id"]
    alice.do("kill", her_id)
    assert her_id not in server.workers()
    assert evaluate(hers, ALLOCATE) != 0
    assert bob.pids() == {his.pid}
    await_log(server, "alice asked for that")


def test_suspend_and_resume_wait_for_the_outcome(server, operator):
    client = start_client(server)
    identity = operator.row(client)["id"]
    operator.do("suspend", identity)
    row = operator.row(client)
    assert (row["state"], row["memory_nvml"]) == ("suspended", 0)
    assert row["memory_saved"] >= 64 * MIB
    assert evaluate(client, ALLOCATE) == 0
    operator.do("suspend", identity, "--hold")
    assert operator.row(client)["state"] == "held"
    operator.do("resume", identity)
    assert operator.row(client)["state"] in ("running", "idle")

    export = "cuda.cuIpcGetMemHandle(ctypes.create_string_buffer(64), held)"
    assert evaluate(client, export) == 0
    reason = operator.row(client)["cannot_suspend"]
    assert f"client {identity} cannot be suspended: {reason}" in operator.complaint(
        "suspend", identity
    )
    assert f"(cannot be suspended: {reason})" in operator.do("ps")


@pytest.mark.concurrent
@pytest.mark.parametrize("scheme", ["tls", "tcp"])
def test_commands_work_with_a_token(build, start_server, short_path, scheme):
    state = short_path / "state"
    tokens = [new_token(build, state, name) for name in ("alice", "bob")]
    server = start_server("--state", state, "--listen", f"{scheme}://127.0.0.1:0")
    address = network_address(server)
    alice, bob = (Asker(build, address, CULVERT_TOKEN=token) for token in tokens)
    client = start_client(server, address, CULVERT_TOKEN=tokens[0])
    row = alice.row(client)
    assert (row["tenant"], row["command"]) == ("alice", "trainer")
    assert row["address"].startswith("127.0.0.1:")
    assert bob.pids() == set()
    assert "no client has the ID" in bob.complaint("kill", row["id"])
    assert "token" in Asker(build, address).complaint("ps")
    alice.do("kill", row["id"])
    assert evaluate(client, ALLOCATE) != 0
    assert "malformed" not in server.log()


@pytest.mark.concurrent
def test_commands_pass_through_a_relay(build, start_server, short_path):
    state = short_path / "state"
    token = new_token(build, state)
    upstream = start_server("--state", state, "--listen", "tls://127.0.0.1:0")
    relay = start_server("--upstream", network_address(upstream), env={"CULVERT_TOKEN": token})
    asker, client = Asker(build, relay.address), start_client(relay)
    start_client(upstream)
    assert asker.pids() == {client.pid}
    row = asker.row(client)
    assert (row["tenant"], row["command"]) == ("alice", "trainer")
    assert room_at(relay.address)[::2] == (False, 1)
    relay.process.terminate()
    await_log(relay, "draining")
    assert room_at(relay.address)[0] is True
    asker.do("suspend", row["id"])
    assert asker.row(client)["state"] == "suspended"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as other users")
def test_users_of_a_relay_stay_apart(start_server, short_path):
    upstream = start_server()  # to which the relay is the operator
    relay = start_server("--upstream", upstream.address)
    for path in (short_path, relay.socket.parent):
        path.chmod(0o711)
    relay.socket.chmod(0o666)
    alice, bob = 61001, 61002
    start_client(upstream)
    with greet(relay.address, CUDA, user=alice)[0], greet(relay.address, CUDA, user=bob)[0]:
        (hers,), (his,) = (ask_as(user, relay.address, LIST)[1] for user in (alice, bob))
        everyone = set(ask_as(None, relay.address, LIST)[1])
        assert len(everyone - {hers, his}) == 1
        for other in everyone - {hers}:
            assert "no client has the ID" in ask_as(alice, relay.address, KILL, other)[0]
        assert ask_as(bob, relay.address, KILL, his) == ("", [])
        assert set(ask_as(None, relay.address, LIST)[1]) == everyone - {his}


def test_room_is_within_the_quota_and_the_gpu(start_shared):
    server, alice, bob = start_shared(alice="memory = 2g\nclients = 2")
    assert room_at(alice.address) == (False, 2 * GIB, 1, 2)
    client = start_client(server, alice.address)
    assert room_at(alice.address) == (False, 2 * GIB - alice.row(client)["memory"], 1, 1)
    _, memory, gpus, slots = room_at(bob.address)
    assert (15 * GIB < memory <= 16 * GIB - 64 * MIB, gpus, slots) == (True, 1, 2**32 - 1)
    server.process.terminate()
    await_log(server, "draining")
    assert room_at(bob.address)[0] is True


def test_names_stay_text(server, operator):
    name = b'\x1b[2J"\\\n\xc3\xa9\xff\xe2\x80\xae'
    client = start_client(server, name=name)
    assert operator.row(client)["command"] == '\x1b[2J"\\\né\xff\u202e'
    operator.env["LC_ALL"] = "C.UTF-8"
    shown = r'\x1b[2J"\\x0aé\xff\xe2\x80\xae'
    assert f"  {shown}  local" in operator.do("ps")
    assert f"  {shown}  local" in operator.do("top", "--count=1")


def test_the_default_server_is_that_of_serve(build, short_path):
    env = {"XDG_RUNTIME_DIR": str(short_path)}
    result = build.run(build.culvert, "ps", env=env)
    assert result.returncode == 1
    assert re.search(rf"unix:{short_path}/culvert/socket: .*`culvert serve`", result.stderr)
    server = build.start(build.culvert, "serve", "--sim", env=env)
    try:
        assert server.stdout.readline().startswith("listening on")
        assert build.run(build.culvert, "ps", env=env).stdout.startswith("ID ")
    finally:
        server.terminate()
        finish(server)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("kill", "no client was named"),
        ("kill 12x", "is not an ID"),
        ("kill 4294967297", "is not an ID"),
        ("suspend 1 2", "unexpected argument"),
        ("resume --hold 1", "unknown option"),
        ("ps --sim", "unknown option"),
        ("top --interval 1ms", "at least 100ms"),
        ("serve --sim --metrics 9464", "HOST:PORT"),
    ],
)
def test_mistakes_are_named(build, short_path, words, message):
    result = build.run(build.culvert, *words.split(), env={"XDG_RUNTIME_DIR": str(short_path)})
    assert result.returncode == 2
    assert message in result.stderr


def test_other_versions_and_verbs_are_refused(server):
    for fields, message in [
        ({"verb": LIST, "version": 1}, "control version 2 and the client version 1"),
        ({"verb": 0}, "does not know this command"),
        ({"verb": 99}, "does not know this command"),
        ({"verb": LIST, "flags": 2}, "does not know this command"),
    ]:
        connection, refusal = inquire(server.address, **fields)
        connection.close()
        assert message in refusal


def test_an_asker_that_waits_holds_up_nobody_and_may_leave(server, operator):
    client = start_client(server)
    worker = operator.row(client)["id"]

    def sockets():
        table = Path("/proc/net/unix").read_text()
        return table.count(f" {server.socket}\n")

    before = sockets()
    os.kill(worker, signal.SIGSTOP)
    wait_until(lambda: ") T " in Path(f"/proc/{worker}/stat").read_text(), "it has stopped")
    leaving, _ = inquire(server.address, SUSPEND, worker)
    assert operator.pids() == {client.pid}
    assert not select.select([leaving], [], [], 0)[0]
    leaving.close()
    wait_until(lambda: sockets() <= before, "the one that left is forgotten")
    waiting, _ = inquire(server.address, SUSPEND, worker)
    operator.do("kill", worker)
    with waiting:
        assert b"has ended meanwhile" in waiting.recv(512)


def test_a_new_manager_lists_the_clients_of_the_last(build, server, operator):
    client = start_client(server, name=b"two\nlines")
    before = operator.row(client)
    server.process.kill()
    server.process.wait()
    successor = build.start(build.culvert, "serve", "--sim", "--listen", server.address)
    try:
        assert successor.stdout.readline().startswith("listening on")
        after = operator.row(client)
        assert all(after[key] == before[key] for key in ("id", "command", "tenant", "memory"))
        operator.do("kill", after["id"])
        assert evaluate(client, ALLOCATE) != 0
    finally:
        successor.send_signal(signal.SIGINT)
        finish(successor)


def test_any_answer_is_printed_safely_or_refused(build, short_path):
    choice = random.Random(7)
    asker = Asker(build, f"unix:{short_path}/mock", LC_ALL="C.UTF-8")

    def run(answer, *words):
        def serve():
            connection, _ = mock.accept()
            with connection:
                connection.recv(8752, socket.MSG_WAITALL)
                connection.sendall(struct.pack("<2I504x", MAGIC, VERSION) + answer)

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        result = asker.run(*words)
        thread.join(PATIENCE)
        return result

    def header(*counts):
        return struct.pack("<5I492x", 2, 0, *counts)

    with socket.create_server(str(short_path / "mock"), family=socket.AF_UNIX) as mock:
        for _ in range(5):
            answer = header(3, 4, 20) + choice.randbytes(3 * 216 + 4 * 200 + 20 * 576)
            assert len(json.loads(run(answer, "ps", "--json").stdout)["clients"]) == 20
            lines = run(answer, "top", "--count=1").stdout.split("\n")
            assert len(lines) == 2 + 5 + 6 + 21 + 1
            assert not re.search("[\0-\x1f\x7f-\x9f]", "".join(lines))
        assert "malformed" in run(header(0, 0, 2**32 - 1), "ps").stderr
        assert "before it had answered" in run(header(0, 0, 1), "ps").stderr


class Terminal:
    """`culvert top` on a pseudo-terminal."""

    def __init__(self, server):
        self.keys, self.device = os.openpty()
        self.modes = termios.tcgetattr(self.device)
        self.unread = ""
        self.resize(40, 200)
        self.process = subprocess.Popen(
            [server.build.culvert, "top", "--server", server.address, "--interval=100ms"],
            env=server.build.environment({"TERM": "xterm"}),
            stdin=self.device,
            stdout=self.device,
        )

    def resize(self, lines, columns):
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def read_until(self, text):
        while text not in self.unread:
            assert select.select([self.keys], [], [], PATIENCE)[0]
            self.unread += os.read(self.keys, 1 << 16).decode()
        before, _, self.unread = self.unread.partition(text)
        return before

    def frame(self):
        return re.sub(r"\x1b\[[KJ]|\r", "", self.read_until("\x1b[H")).split("\n")


@pytest.mark.concurrent
@pytest.mark.parametrize("ending", ["key", "signal"])
def test_top_follows_the_terminal_and_restores_it(server, ending):
    terminal = Terminal(server)
    try:
        terminal.read_until("\x1b[?1049h")
        start_client(server)
        wait_until(lambda: "trainer" in "".join(terminal.frame()), "the client is shown")
        assert not termios.tcgetattr(terminal.device)[3] & termios.ECHO
        terminal.resize(5, 30)
        terminal.process.send_signal(signal.SIGWINCH)
        wait_until(lambda: len(terminal.frame()) <= 5, "the view has shrunk")
        assert max(map(len, terminal.frame())) == 30
        server.process.send_signal(signal.SIGSTOP)
        if ending == "key":
            os.write(terminal.keys, b"q")
        else:
            terminal.process.terminate()
        terminal.read_until("\x1b[?25h\x1b[?1049l")
        assert terminal.process.wait(PATIENCE) == (0 if ending == "key" else -signal.SIGTERM)
        assert termios.tcgetattr(terminal.device) == terminal.modes
    finally:
        server.process.send_signal(signal.SIGCONT)
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.keys)
        os.close(terminal.device)


def test_top_is_plain_in_a_pipe(operator):
    output = operator.do("top", "--count=2", "--interval=100ms")
    assert (output.count("BUSY"), output.count("COMMAND"), "\x1b" in output) == (2, 2, False)


def metrics_port(server):
    return int(await_log(server, r"metrics at http://127\.0\.0\.1:(\d+)/metrics")[1])


def fetch(server, path, method="GET"):
    connection = HTTPConnection("127.0.0.1", metrics_port(server), timeout=PATIENCE)
    connection.request(method, path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.fixture
def watched(start_shared):
    """A server with metrics, at which alice has a suspended client and has had one refused."""
    keys = "memory = 2g\npinned = 1g\nclients = 1\nshare = 3"
    server, alice, bob = start_shared("--metrics", "127.0.0.1:0", alice=keys)
    client = start_client(server, alice.address)
    start_client(server, alice.address, result="refused")
    start_client(server, bob.address)
    alice.do("suspend", alice.row(client)["id"])
    return server


def test_metrics_count_what_happened(watched):
    status, text = fetch(watched, "/metrics?ignored=1")
    samples = {k: float(v) for k, v in re.findall(r"^culvert_(.*) (\S+)$", text, re.MULTILINE)}
    expected = {"clients": 1, "clients_limit": 1, "suspended_clients": 1, "share": 3}
    expected |= {"admissions_total": 1, "refusals_total": 1, "suspensions_total": 1}
    expected |= {"memory_limit_bytes": 2 * GIB, "pinned_limit_bytes": GIB, "nvml_memory_bytes": 0}
    assert status == 200
    assert {name: samples[f'tenant_{name}{{tenant="alice"}}'] for name in expected} == expected
    assert samples['tenant_memory_bytes{tenant="bob"}'] >= 64 * MIB
    assert 'tenant_memory_limit_bytes{tenant="bob"}' not in samples
    assert re.search(rf'gpu_memory_size_bytes{{gpu="0",uuid="GPU-.*"}} {16 * GIB}\n', text)

    assert (fetch(watched, "/readyz"), samples["draining"]) == ((200, "ok\n"), 0)
    watched.process.terminate()
    await_log(watched, "draining")
    assert (fetch(watched, "/healthz")[0], fetch(watched, "/readyz")[0]) == (200, 503)
    assert "\nculvert_draining 1\n" in fetch(watched, "/metrics")[1]


def test_promtool_accepts_the_metrics(watched):
    promtool = shutil.which("promtool", path=f"{ROOT}/.deps/bin:{os.environ['PATH']}")
    if not promtool:
        pytest.skip("promtool is missing; `scripts/get-dependencies test` gets it")
    text = fetch(watched, "/metrics")[1]
    result = subprocess.run(
        [promtool, "check", "metrics"], input=text, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_bad_and_silent_readers_of_metrics_cost_only_themselves(build, start_server):
    server = start_server("--metrics", "127.0.0.1:0")
    place = ("127.0.0.1", metrics_port(server))
    silent = [socket.create_connection(place, PATIENCE) for _ in range(40)]
    assert silent[0].recv(1) == b""
    for request in (b"\0\xff junk\r\n\r\n", b"GET / HTTP/1.1\r\nA: " + b"a" * 9000 + b"\r\n\r\n"):
        with socket.create_connection(place, PATIENCE) as connection:
            connection.sendall(request)
            assert re.match(rb"HTTP/1\.\d 4", connection.recv(100))
    for _ in range(40):
        with socket.create_connection(place, PATIENCE) as hasty:
            hasty.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
    assert fetch(server, "/nothing")[0] == 404
    assert fetch(server, "/metrics", "POST")[0] in (405, 501)
    assert fetch(server, "/metrics", "HEAD") == (200, "")
    assert "culvert_build_info{" in fetch(server, "/metrics")[1]
    assert Asker(build, server.address).pids() == set()
    for connection in silent:
        connection.close()
