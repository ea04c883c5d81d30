"""What clients see when servers, workers and other clients fail, and what they cost at rest."""

import os
import re
import signal
import socket
import struct
import threading
import time
from pathlib import Path

import pytest
from harness import MODES, PATIENCE, ROOT, assert_passes_silently, finish, wait_until

CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES = 701


def act(server, actor, first_line, env=None):
    """Starts one of programs/actors.cu, and waits until it has reached its first step."""
    client = server.start(server.build.program("cases"), actor, env=env)
    assert client.stdout.readline() == first_line + "\n", finish(client).stderr
    return client


def worker_of(server):
    """The one worker that has a client: a spare has no channels."""

    def has_channels(pid):
        try:
            return "culvert-channel" in Path(f"/proc/{pid}/maps").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return False

    (worker,) = filter(has_channels, server.workers())
    return worker


def gibibytes_in_use(server):
    result = server.run(server.build.program("cases"), "print_memory_in_use")
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


def complaint_of_init(build, address):
    """Checks that cuInit fails each time, and returns the one line that says why."""
    settings = {"LD_LIBRARY_PATH": str(build.client_dir), "CULVERT_SERVER": address}
    result = build.run(build.program("cases"), "print_result_of_init", env=settings)
    first, second = map(int, result.stdout.split())
    assert first == second != 0
    (line,) = result.stderr.splitlines()
    return line


def test_with_no_server_init_names_the_address_and_the_cause(build, short_path):
    address = f"unix:{short_path}/absent"
    line = complaint_of_init(build, address)
    assert address in line and "No such file" in line


def test_a_dead_servers_socket_is_named(build, short_path):
    with socket.socket(socket.AF_UNIX) as left_behind:
        left_behind.bind(str(short_path / "socket"))
    line = complaint_of_init(build, f"unix:{short_path}/socket")
    assert str(short_path) in line and "refused" in line


def test_with_no_address_init_says_how_to_give_one(build):
    assert "CULVERT_SERVER" in complaint_of_init(build, "")


def own_preamble():
    header = (ROOT / "src/protocol/greeting.h").read_text()
    names = "PROTOCOL_MAGIC", "PROTOCOL_VERSION"
    return [int(re.search(rf"#define {name} (\w+)U", header)[1], 0) for name in names]


def test_a_client_names_both_protocol_versions(build, short_path):
    magic, version = own_preamble()
    done = threading.Event()

    def answer_as_a_later_release(listener):
        while not done.is_set():
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                continue
            with connection:
                connection.sendall(struct.pack("<II504x", magic, 4711))
                while connection.recv(65536):
                    pass

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(short_path / "socket"))
        listener.listen()
        listener.settimeout(0.05)
        peer = threading.Thread(target=answer_as_a_later_release, args=[listener])
        peer.start()
        try:
            line = complaint_of_init(build, f"unix:{short_path}/socket")
        finally:
            done.set()
            peer.join()
    assert "version 4711" in line and f"version {version}" in line


def test_a_server_names_both_protocol_versions_and_goes_on(server):
    magic, version = own_preamble()
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(PATIENCE)
        client.connect(str(server.socket))
        client.sendall(struct.pack("<II", magic, 4711))
        welcome = client.recv(512, socket.MSG_WAITALL)
    assert list(struct.unpack_from("<II", welcome)) == [magic, version]
    assert re.findall(rb"\d+", welcome[8:]) in (
        [b"4711", b"%d" % version],
        [b"%d" % version, b"4711"],
    )
    assert gibibytes_in_use(server) == 0


@pytest.mark.parametrize("seed", [1, 2])
def test_a_worker_refuses_garbled_calls_and_goes_on(build, server, seed):
    result = server.run(build.program("garbling-client"), seed)
    assert_passes_silently(result)
    assert int(result.stdout) > 300


@pytest.mark.concurrent
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("activity", ["idle", "waiting", "launching", "polling"])
def test_a_killed_worker_gives_its_client_a_sticky_error(server, activity, mode):
    client = act(server, f"lose_the_worker_while_{activity}", "ready", MODES[mode])
    worker = worker_of(server)
    os.kill(worker, signal.SIGKILL)
    wait_until(lambda: worker not in server.workers(), "the worker is gone")
    result = finish(client)
    assert result.returncode == 0, result.stderr
    (line,) = result.stderr.splitlines()
    assert "worker" in line
    assert gibibytes_in_use(server) == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "actor", ["hold_memory_in_a_blocked_call", "hold_memory_and_leave_a_child"]
)
def test_a_killed_clients_memory_comes_back(server, actor, mode):
    client = act(server, actor, "holding", MODES[mode])
    assert gibibytes_in_use(server) == 3
    client.kill()
    wait_until(lambda: gibibytes_in_use(server) == 0, "the memory is back")
    finish(client)


@pytest.mark.parametrize("mode", ["sleeping", "spinning"])
def test_nothing_runs_after_a_queued_call_that_failed(build, start_server, mode):
    error = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    server = start_server(env={"CULVERT_SIM_FAIL": f"cuLaunchKernel:20:{error}"})
    result = server.run(build.program("cases"), "print_launches_that_ran", env=MODES[mode])
    assert result.stdout == f"ran 19, error {error}, then {error}\n"
    (line,) = result.stderr.splitlines()
    assert "cuLaunchKernel" in line and "CULVERT_SYNC" in line


def test_in_sync_mode_a_failed_call_fails_alone(build, start_server):
    error = CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    server = start_server(env={"CULVERT_SIM_FAIL": f"cuLaunchKernel:20:{error}"})
    result = server.run(build.program("cases"), "print_launches_that_ran", env=MODES["sync"])
    assert (result.stdout, result.stderr) == (f"ran 19, error {error}, then 0\n", "")


def test_a_limit_that_stops_pinning_is_named_with_its_value_and_remedy(build, server):
    result = server.run(build.program("cases"), "pin_beyond_the_file_size_limit")
    assert result.returncode == 0, result.stderr
    (line,) = result.stderr.splitlines()
    assert str(256 << 20) in line and "ulimit -f" in line


@pytest.mark.parametrize("mode", MODES)
def test_registered_memory_where_the_worker_has_its_own(server, mode):
    client = act(server, "register_memory_at_a_given_address", "ready", MODES[mode])
    maps = Path(f"/proc/{worker_of(server)}/maps").read_text()
    client.stdin.write(re.search(r"^(\w+)-\w+ rw-p .*/libc\.so", maps, re.MULTILINE)[1] + "\n")
    assert_passes_silently(finish(client))


def thread_states(*pids):
    """Each thread's state, and how often it has been switched out."""
    states = {}
    for status in (path for pid in pids for path in Path(f"/proc/{pid}/task").glob("*/status")):
        fields = dict(re.findall(r"^(\w+):\s+(\w+)", status.read_text(), re.MULTILINE))
        switches = int(fields["voluntary_ctxt_switches"]) + int(
            fields["nonvoluntary_ctxt_switches"]
        )
        states[status.parent, fields["Name"]] = fields["State"], switches
    return states


@pytest.mark.parametrize("mode", MODES)
def test_an_idle_client_and_its_worker_come_to_rest(server, mode):
    client = act(server, "work_and_then_idle", "idle", MODES[mode])
    processes = client.pid, worker_of(server)

    def no_thread_runs_or_wakes():
        before = thread_states(*processes)
        time.sleep(0.5)
        return before == thread_states(*processes) and {s for s, _ in before.values()} == {"S"}

    wait_until(no_thread_runs_or_wakes, "every thread sleeps")
    result = finish(client)
    assert (result.returncode, result.stderr) == (0, "")
