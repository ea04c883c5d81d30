"""The manager, seen through its socket and its processes. The clients here only say hello."""

import contextlib
import os
import re
import resource
import signal
import socket
import stat
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import PATIENCE, await_log, finish, wait_until

MAGIC, VERSION = 0x76756C63, 2
CUDA, NVML = 1, 2
WELCOME_BYTES = 512


def hello(service=CUDA, window=0, spans=0, environment=b""):
    fixed = struct.pack("<4IQ512x", MAGIC, VERSION, service, window, spans)
    return fixed + environment.ljust(8192 + 24, b"\0")


def refusal_from(client):
    welcome = client.recv(WELCOME_BYTES)
    assert struct.unpack_from("<2I", welcome) == (MAGIC, VERSION)
    return welcome[8:].partition(b"\0")[0].decode()


@pytest.fixture
def connect():
    with contextlib.ExitStack() as sockets:

        def connect(path, greeting=b""):
            client = sockets.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(str(path))
            client.settimeout(PATIENCE)
            with contextlib.suppress(BrokenPipeError):  # a refusal may be waiting all the same
                client.sendall(greeting)
            return client

        yield connect


@pytest.fixture
def admit(connect):
    """Returns a connection, and the worker that the server's info log names for it."""

    def admit(server, **fields):
        def assigned():
            return re.findall(r"worker (\d+) serves", server.log())

        before = len(assigned())
        client = connect(server.socket, hello(**fields))
        assert refusal_from(client) == ""
        wait_until(lambda: len(assigned()) > before, "the worker is logged")
        return client, int(assigned()[-1])

    return admit


@pytest.fixture
def chatty_server(start_server):
    return lambda *options, **env: start_server(*options, env={"CULVERT_LOG": "info", **env})


def descriptors_of(pid):
    return sorted(int(entry.name) for entry in Path(f"/proc/{pid}/fd").iterdir())


def warm_workers(server, count):
    def ready():
        return re.findall(r"warm worker (\d+) is ready", server.log())

    wait_until(lambda: len(ready()) >= count, f"{count} workers have warmed up")
    return [int(pid) for pid in ready()]


def test_each_client_has_a_worker_that_ends_with_it(chatty_server, admit):
    server = chatty_server()
    (first, first_worker), (_, second_worker) = admit(server), admit(server)
    assert server.workers() == {first_worker, second_worker}
    first.close()
    wait_until(lambda: server.workers() == {second_worker}, "the first worker has ended")
    line = f"info: worker {first_worker} of process {os.getpid()} ended"
    wait_until(lambda: line in server.log(), "its end is logged as normal")


def test_manager_keeps_neither_the_driver_nor_a_clients_socket(chatty_server, admit):
    server = chatty_server()
    admit(server)
    pid = server.process.pid
    time.sleep(0.1)
    before = descriptors_of(pid)
    for _ in range(3):
        admit(server)
    wait_until(lambda: len(descriptors_of(pid)) <= len(before), "the sockets are closed")
    assert "libcuda" not in Path(f"/proc/{pid}/maps").read_text()


def test_worker_starts_clean(build, chatty_server, admit):
    client_folder = str(build.client_dir)
    server = chatty_server(LD_LIBRARY_PATH=f"/a:{client_folder}/:/b", CULVERT_SERVER="unix:/x")
    _, worker = admit(server)
    process = Path(f"/proc/{worker}")
    environment = (process / "environ").read_text().split("\0")
    assert "LD_LIBRARY_PATH=/a:/b" in environment
    assert "CULVERT_SERVER=unix:/x" not in environment
    assert int(re.search(r"stack size +(\d+)", (process / "limits").read_text())[1]) <= 8 << 20
    assert os.readlink(process / "fd/0") == "/dev/null"
    assert re.search(r"SigBlk:\s+0+\n", (process / "status").read_text())
    assert os.getsid(worker) == worker


def test_slow_clients_hold_up_nobody(server, connect):
    silent = [connect(server.socket) for _ in range(300)]
    halting = connect(server.socket, hello()[:100])
    assert refusal_from(connect(server.socket, hello())) == ""
    halting.sendall(hello()[100:])
    assert refusal_from(halting) == ""
    assert "too many connections" in refusal_from(silent[0])


def test_other_version_is_refused_after_the_preamble(server, connect):
    refusal = refusal_from(connect(server.socket, struct.pack("<2I", MAGIC, 7)))
    assert re.search(rf"version {VERSION}\b.*version 7\b", refusal)
    assert not server.workers()


@pytest.mark.parametrize(
    "greeting, cause",
    [
        (b"GET / HTTP/1.1\r\n\r\n", "culvert's client library"),
        (hello(service=9), "malformed"),
        (hello(window=99), "malformed"),
        (hello(spans=1 << 40), "malformed"),
        (hello(environment=b"x" * 8192), "malformed"),
    ],
    ids=["http", "service", "window", "spans", "environment"],
)
def test_bad_hello_is_refused(server, connect, greeting, cause):
    assert cause in refusal_from(connect(server.socket, greeting))
    assert not server.workers()
    assert refusal_from(connect(server.socket, hello())) == ""


@pytest.mark.parametrize("room", [0, 1], ids=["at accept", "at the worker's start"])
def test_lack_of_descriptors_is_explained_and_survived(chatty_server, admit, connect, room):
    server = chatty_server()
    pid = server.process.pid
    client, _ = admit(server)
    client.close()
    wait_until(lambda: not server.workers(), "the manager is idle")
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    free = [number for number in range(100) if number not in descriptors_of(pid)]
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (free[room], limits[1]))
    for _ in range(2):
        assert "ulimit -n" in refusal_from(connect(server.socket, hello()))
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    admit(server)


def test_killed_worker_is_logged_and_its_client_disconnected(chatty_server, admit):
    server = chatty_server()
    client, worker = admit(server)
    os.kill(worker, signal.SIGKILL)
    assert client.recv(1) == b""
    line = f"warn: worker {worker} of process {os.getpid()} was killed by signal 9"
    wait_until(lambda: line in server.log(), "the end is logged")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_signal_removes_the_socket_and_ends_the_workers(chatty_server, admit, stop):
    server = chatty_server("--warm", "1")
    _, stuck = admit(server, service=NVML)
    os.kill(stuck, signal.SIGSTOP)
    workers = [stuck, *warm_workers(server, 1)]
    server.process.send_signal(stop)
    assert server.process.wait(PATIENCE) == 0
    assert not server.socket.exists()
    assert not any(Path(f"/proc/{worker}").exists() for worker in workers)


def test_listens_on_several_sockets_for_its_owner_only(start_server, short_path, connect):
    second = short_path / "second"
    server = start_server(f"--listen=unix:{second}")
    wait_until(lambda: f"listening on unix:{second}" in server.log(), "both are announced")
    for path in server.socket, second:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert refusal_from(connect(path, hello())) == ""


@pytest.mark.parametrize("mode", ["660", "0666"])
def test_sockets_get_the_mode_that_was_asked_for(start_server, mode):
    server = start_server("--socket-mode", mode)
    assert stat.S_IMODE(server.socket.stat().st_mode) == int(mode, 8)


@pytest.mark.parametrize("mode", ["", "rw", "680", "-600", "060", "4660"])
def test_a_bad_socket_mode_is_refused(build, mode):
    result = build.run(build.culvert, "serve", "--sim", "--socket-mode", mode)
    assert result.returncode == 2 and "--socket-mode" in result.stderr


def test_stale_socket_is_replaced(start_server, short_path, connect):
    stale = short_path / "stale"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(stale))
    server = start_server("--listen", f"unix:{stale}")
    wait_until(lambda: str(stale) in server.log(), "it listens there")
    assert refusal_from(connect(stale, hello())) == ""


def test_live_server_keeps_its_socket(build, server, short_path, connect):
    other = short_path / "other"
    listen = ["--listen", f"unix:{other}", "--listen", server.address]
    second = build.run(build.culvert, "serve", "--sim", *listen)
    assert second.returncode == 1
    assert "already listening" in second.stderr
    assert not other.exists()
    assert refusal_from(connect(server.socket, hello())) == ""


@pytest.fixture(params=["unix", "tls"])
def orphaned_listener(request, short_path):
    """A listener whose maker has ended, as in a killed manager's child, and its address."""
    is_unix = request.param == "unix"
    with socket.socket(socket.AF_UNIX if is_unix else socket.AF_INET) as listener:
        listener.bind(str(short_path / "orphan") if is_unix else ("127.0.0.1", 0))
        listen = f"import socket; socket.socket(fileno={listener.fileno()}).listen(1024)"
        subprocess.run([sys.executable, "-c", listen], pass_fds=[listener.fileno()], check=True)
        name = listener.getsockname()
        yield listener, f"unix:{name}" if is_unix else f"tls://127.0.0.1:{name[1]}"


def test_a_server_waits_for_a_dead_ones_listener_to_close(
    start_server, short_path, orphaned_listener
):
    listener, address = orphaned_listener
    server = start_server("--listen", address, "--state", short_path / "state")
    time.sleep(0.1)  # its first address is open, so it now meets the second
    listener.close()
    await_log(server, re.escape(f"listening on {address}"))


def test_a_listener_that_stays_open_is_left_alone(build, short_path, orphaned_listener):
    _, address = orphaned_listener
    options = ["--listen", address, "--state", short_path / "state"]
    result = build.run(build.culvert, "serve", "--sim", *options)
    assert result.returncode == 1
    assert f"cannot listen on {address}" in result.stderr and "choose another" in result.stderr


def test_file_in_the_way_is_left_alone(build, short_path):
    notes = short_path / "notes"
    notes.write_text("precious")
    result = build.run(build.culvert, "serve", "--sim", "--listen", f"unix:{notes}")
    assert result.returncode == 1
    assert "not a socket" in result.stderr
    assert notes.read_text() == "precious"


def test_default_socket_is_in_the_runtime_folder(build, short_path, connect):
    process = build.start(build.culvert, "serve", "--sim", env={"XDG_RUNTIME_DIR": str(short_path)})
    try:
        path = short_path / "culvert/socket"
        assert process.stdout.readline() == f"listening on unix:{path} (simulated driver)\n"
        assert refusal_from(connect(path, hello())) == ""
    finally:
        process.send_signal(signal.SIGINT)
    assert finish(process).returncode == 0


def test_missing_driver_stops_the_server_at_once(build, short_path):
    place = short_path / "socket"
    result = build.run(build.culvert, "serve", "--driver", "/no/such.so", f"--listen=unix:{place}")
    assert result.returncode == 1
    assert re.fullmatch(r".*/no/such\.so.*--sim.*\n", result.stderr)
    assert not place.exists()


def test_warm_worker_serves_one_client_and_is_replaced(chatty_server, admit):
    server = chatty_server("--warm", "2")
    pool = warm_workers(server, 2)
    client, worker = admit(server)
    assert worker in pool
    client.close()
    pool = set(warm_workers(server, 3)) - {worker}
    wait_until(lambda: server.workers() == pool, "only the two idle workers are left")


@pytest.mark.parametrize(
    "fields", [{"environment": b"CUDA_VISIBLE_DEVICES=0"}, {"window": 1}, {"service": NVML}]
)
def test_unusual_client_gets_a_cold_worker(chatty_server, admit, fields):
    server = chatty_server("--warm", "1")
    (warm,) = warm_workers(server, 1)
    _, worker = admit(server, **fields)
    assert server.workers() == {warm, worker}
    assert worker != warm


def test_dead_warm_worker_is_replaced(chatty_server, admit):
    server = chatty_server("--warm", "1")
    (first,) = warm_workers(server, 1)
    os.kill(first, signal.SIGKILL)
    second = warm_workers(server, 2)[1]
    assert admit(server)[1] == second


def test_failing_warm_workers_are_retried_ever_more_slowly(chatty_server):
    server = chatty_server("--warm", "4", CULVERT_SIM_DEVICES="0")
    wait_until(lambda: "starts in 4 s" in server.log(), "the third failure")
    assert re.findall(r"starts in (\d+) s", server.log())[:3] == ["1", "2", "4"]


def test_idle_worker_ends_with_a_killed_manager(chatty_server):
    server = chatty_server("--warm", "1")
    (worker,) = warm_workers(server, 1)
    assert Path(f"/proc/{worker}/exe").exists()
    server.process.kill()
    wait_until(lambda: not Path(f"/proc/{worker}/exe").exists(), "the worker has ended")
