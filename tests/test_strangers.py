"""What tenants see of each other, who is an operator, the log, and an operator's slips."""

import fcntl
import json
import os
import re
import signal
import sys

import pytest
from access import complaint, network_address, new_token, token_command
from harness import await_log, finish, wait_until
from tenants import OK, Client

TWO_GPUS = {"CULVERT_SIM_DEVICES": "2"}
CONTAINERS = {
    "pids": ["unshare", "--pid", "--fork", "--mount-proc"],
    "users": ["unshare", "--map-root-user"],
}


@pytest.mark.parametrize("inside", CONTAINERS.values(), ids=CONTAINERS)
def test_root_in_a_container_is_no_operator(build, start_server, short_path, inside):
    if build.run(*inside, "true").returncode:
        pytest.skip("this user cannot make the namespace")
    (short_path / "config").write_text(f"[tenant admin]\nusers = {os.geteuid()}\noperator = yes\n")
    server = start_server("--config", short_path / "config")
    other = Client(server)
    place = "--server", server.address
    assert json.loads(build.run(build.culvert, "ps", "--json", *place).stdout)["operator"]
    listing = json.loads(build.run(*inside, build.culvert, "ps", "--json", *place).stdout)
    assert (listing["operator"], listing["clients"]) == (False, [])
    assert (
        "no client has the ID"
        in build.run(*inside, build.culvert, "kill", *place, other.worker).stderr
    )
    assert Client(server, inside, starts=False)("nvml_processes") == ""
    assert other("allocate 1") == OK


def test_nvml_shows_only_the_tenants_own_processes(start_tenants):
    tenants = start_tenants()
    clients = [tenants.client(name) for name in ("alice", "alice", "bob")]
    clients += [tenants.client("alice", CULVERT_MEMORY="1g"), Client(tenants.server)]
    assert [client("allocate 8") for client in clients] == [OK] * 5
    pids = [str(client.process.pid) for client in clients]
    seen = [{pids.index(pid) for pid in client("nvml_processes").split()} for client in clients]
    assert seen == [{0, 1, 3}, {0, 1, 3}, {2}, {3}, {0, 1, 2, 3, 4}]


@pytest.mark.parametrize("settings", [{}, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}], ids=["free", "bus"])
def test_cuda_and_nvml_number_the_gpus_alike(start_tenants, settings):
    tenants = start_tenants(env=TWO_GPUS)
    neighbour = tenants.client("bob", CUDA_VISIBLE_DEVICES="0")
    assert neighbour("allocate 4096") == OK
    wait_until(lambda: tenants.row("bob")["memory_nvml"], "NVML has seen it")
    late, early = (tenants.client("alice", starts=False, **settings) for _ in range(2))
    orders = [late("start") and late("devices"), late("nvml_devices"), early("nvml_devices")]
    neighbour.complaints()
    orders.append(early("start") and early("devices"))
    assert orders[0] == orders[1] == ("0,1" if settings else "1,0") and orders[2] == orders[3]


def test_a_uuid_names_a_gpu_that_the_server_lists_by_number(start_tenants):
    tenants = start_tenants(env={"CULVERT_SIM_DEVICES": "3", "CUDA_VISIBLE_DEVICES": "1,2"})
    assert tenants.client("alice", CUDA_VISIBLE_DEVICES="GPU-c2")("devices") == "2"
    assert tenants.client("alice", CUDA_VISIBLE_DEVICES="GPU-c0")("devices") == ""


def test_a_stalled_log_holds_up_nobody_and_repeats_are_counted(build, short_path):
    (short_path / "config").write_text("[default]\nclients = 1\n")
    address = f"unix:{short_path}/socket"
    server = build.start(
        build.culvert,
        "serve",
        "--sim",
        "--config",
        short_path / "config",
        "--listen",
        address,
        env={"CULVERT_LOG": "info"},
    )
    fcntl.fcntl(server.stderr, fcntl.F_SETPIPE_SZ, 4096)
    assert address in server.stdout.readline()
    script = """import ctypes, os
cuda, nvml = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
assert not any(nvml.nvmlInit_v2() or nvml.nvmlShutdown() for _ in range(50))
if os.fork() == 0:
    os.read(0, 1)
    assert all(cuda.cuInit(0) for _ in range(200))
else:
    print(cuda.cuInit(0), flush=True)
    assert os.wait()[1] == 0
"""
    env = {"CULVERT_SERVER": address, "LD_LIBRARY_PATH": str(build.client_dir), **build.preload()}
    try:
        client = build.start(sys.executable, "-c", script, env=env)
        assert client.stdout.readline() == "0\n" and finish(client).returncode == 0
    finally:
        server.send_signal(signal.SIGINT)
    log = finish(server).stderr
    assert log.count("serves NVML") == 50 and log.count("warn: refused a client") == 20
    assert "180 more lines like this one: refused a client" in log


def test_a_workers_output_is_logged_as_its_tenants_text(start_tenants):
    tenants = start_tenants()
    client = tenants.client("alice")
    with open(f"/proc/{client.worker}/fd/2", "wb", buffering=0) as output:
        output.write(b"\x1b[2Jone\rculvert: error: forged\n")
    await_log(
        tenants.server, re.escape(r"warn: tenant alice: \x1b[2Jone\x0dculvert: error: forged")
    )


def test_a_name_in_another_case_gets_the_limits_but_no_power(build, start_tenants):
    tenants = start_tenants("memory = 256m\noperator = yes")
    tenants.tokens["Alice"] = token = new_token(build, tenants.state, "Alice")
    assert tenants.client("Alice", True)("totals") == "256 256 256"
    await_log(
        tenants.server, r"tenant Alice has no section, so it gets the limits of \[tenant alice\]"
    )
    ask = "ps", "--json", "--server", network_address(tenants.server)
    assert not json.loads(build.run(build.culvert, *ask, env={"CULVERT_TOKEN": token}).stdout)[
        "operator"
    ]


def test_a_missing_device_is_named(start_tenants):
    tenants = start_tenants("devices = 7")
    assert "none of the devices of tenant alice (7)" in tenants.client("alice").complaints()[0]


def test_a_lost_key_voids_no_token_in_silence(build, short_path):
    new_token(build, short_path)
    (short_path / "key.pem").unlink()
    result = build.run(
        build.culvert, "serve", "--sim", "--state", short_path, "--listen=tls://127.0.0.1:0"
    )
    assert result.returncode == 1 and "is missing, and 1 token works only with it" in result.stderr
    assert not (short_path / "key.pem").exists()
    assert "a new key is made" in token_command(build, short_path, "create", "bob").stderr


def test_revoking_makes_room_for_a_token(build, short_path):
    new_token(build, short_path)
    with (short_path / "tokens").open("a") as tokens:
        tokens.writelines(
            f"sha256={n:064x} tenant=u{n} created=2026-01-01T00:00:00Z\n" for n in range(99_999)
        )
    assert "revoke some" in token_command(build, short_path, "create", "bob").stderr
    assert token_command(build, short_path, "revoke", "u1").returncode == 0
    new_token(build, short_path, "bob")


def test_the_connect_timeout_holds_on_a_unix_socket(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        said = complaint(server, server.address, CULVERT_CONNECT_TIMEOUT="100ms")
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert "raise CULVERT_CONNECT_TIMEOUT" in said


def test_an_empty_guest_conf_is_refused(build, short_path):
    (short_path / "guest.conf").write_text("# nothing\n")
    result = build.run(build.culvert, "run", "--config", short_path / "guest.conf", "true")
    assert result.returncode == 2 and "has no settings" in result.stderr


@pytest.mark.parametrize("is_remote", [False, True])
def test_an_oversized_module_names_the_limit(start_tenants, is_remote):
    client = start_tenants().client("alice", is_remote)
    assert client(f"claim_module {3 if is_remote else 17}") != OK
    assert "one may have 16 GiB, or 2 GiB over a network" in client.complaints()[0]
