"""Runs as a service in the virtual machine of test_service.py, and prints PASSED at its end."""

import glob
import json
import os
import subprocess
import time
from pathlib import Path

SOCKET = "unix:/run/culvert/socket"
AS_ALICE = ["setpriv", "--reuid=alice", "--regid=alice", "--init-groups"]
THROUGH = ["culvert", "run", "--server", SOCKET, "--"]
DEBS = sorted(glob.glob("/trial/culvert-*.deb"))


def run(*command, succeeds=True):
    print("+", *command, flush=True)
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout.strip()


def show(name):
    return run("systemctl", "show", "--value", "-p", name, "culvert")


def clients():
    return json.loads(run("culvert", "ps", "--json"))["clients"]


def workers():
    return run("pgrep", "--full", "/culvert-worker").split()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def assert_alive(client):
    client.stdin.write("\n")
    client.stdin.flush()
    assert client.stdout.readline() == "0\n"


def install():
    run("dpkg", "--install", *DEBS)
    assert (show("ActiveState"), show("UnitFileState")) == ("inactive", "disabled")
    run("ldconfig")
    assert "libcuda" not in run("ldconfig", "-p")
    run("culvert", "run", "--sim", "--", "/trial/saxpy")
    run("useradd", "--groups", "culvert", "alice")
    override = Path("/etc/systemd/system/culvert.service.d/override.conf")
    override.parent.mkdir()
    override.write_text('[Service]\nEnvironment="OPTIONS=--sim --listen tls://127.0.0.1:7117"\n')
    run("systemctl", "daemon-reload")
    run("systemctl", "start", "culvert")


def check_access():
    run(*AS_ALICE, *THROUGH, "/trial/saxpy")
    stranger = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    assert "Permission denied" in run(*stranger, *THROUGH, "/trial/saxpy", succeeds=False)
    Path("/trial/token").write_text(run("culvert", "token", "create", "bob"))
    remote = ["--server", "tls://127.0.0.1:7117", "--token-file", "/trial/token"]
    run("culvert", "run", *remote, "--", "/trial/saxpy")
    assert glob.glob("/var/lib/culvert/cache/bob/*")
    wait_until(lambda: not clients())


def start_client():
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    command = [*AS_ALICE, *THROUGH, "python3", "/trial/client.py"]
    client = subprocess.Popen(command, text=True, **pipes)
    assert client.stdout.readline() == "0\n"
    return client


def check_worker(client):
    (listed,) = clients()
    assert listed["pid"] == client.pid
    (worker,) = workers()
    status = Path(f"/proc/{worker}/status").read_text()
    assert "Uid:\t0\t" not in status and "CapBnd:\t0000000000000000" in status


def check_reload(client):
    Path("/etc/culvert/tenants.ini").write_text("[tenant team]\nusers = alice\n")
    manager = show("MainPID")
    run("systemctl", "reload", "culvert")
    other = start_client()
    assert "team" in [listed["tenant"] for listed in clients()]
    other.communicate()
    assert show("MainPID") == manager
    assert_alive(client)
    wait_until(lambda: len(clients()) == 1)


def check_takeover(client, *command):
    manager, folder = show("MainPID"), os.stat("/run/culvert").st_ino
    run(*command)
    wait_until(lambda: show("MainPID") not in ("0", manager) and show("SubState") == "running")
    assert_alive(client)
    assert [listed["pid"] for listed in clients()] == [client.pid]
    assert os.stat("/run/culvert").st_ino == folder


def check_kill():
    victim = start_client()
    (listed,) = [listed for listed in clients() if listed["pid"] == victim.pid]
    run("systemctl", "restart", "culvert")
    run("culvert", "kill", str(listed["id"]))
    wait_until(lambda: len(workers()) == 1)
    victim.communicate()


def check_drain(client):
    run("systemctl", "stop", "--no-block", "culvert")
    wait_until(lambda: show("SubState") == "stop-sigterm")
    run(*THROUGH, "/trial/saxpy", succeeds=False)
    assert_alive(client)
    client.communicate()
    wait_until(lambda: show("ActiveState") == "inactive")
    assert show("Result") == "success"


def check_removal():
    run("systemctl", "start", "culvert")
    run("dpkg", "--purge", "culvert-server", "culvert-client")
    assert show("ActiveState") == "inactive"
    assert not glob.glob("/usr/*/culvert*") and os.path.exists("/var/lib/culvert/key.pem")


def main():
    install()
    check_access()
    client = start_client()
    check_worker(client)
    check_reload(client)
    check_takeover(client, "systemctl", "restart", "culvert")
    check_takeover(client, "kill", "-KILL", show("MainPID"))
    check_takeover(client, "dpkg", "--install", *DEBS)
    check_kill()
    check_drain(client)
    check_removal()


try:
    main()
    print("PASSED", flush=True)
finally:
    subprocess.run(["journalctl", "--no-pager", "--unit=culvert"])
