"""A server that is watched for leaks. CULVERT_TEST_SEED picks other kills and other garbage."""

import contextlib
import os
import random
import re
import resource
import select
import signal
import socket
import ssl
import time

from access import new_token
from family import Family
from harness import PATIENCE, Server, await_log, finish, wait_until
from ports import reserved_port

SEED = int(os.environ.get("CULVERT_TEST_SEED", "1"))
MIB, GIB = 1 << 20, 1 << 30


class Site:
    """A server with one tenant, on a Unix socket and a TLS port that both outlast a restart."""

    def __init__(self, build, folder, family, port, limits, grace):
        self.build, self.folder, self.family, self.grace = build, folder, family, grace
        self.tls = f"tls://127.0.0.1:{port}"
        self.token = new_token(build, folder / "state")
        (folder / "config").write_text(f"[tenant alice]\nsocket = {folder}/socket\n{limits}")
        self.start_manager()

    def start_manager(self):
        options = ["--listen", self.tls, "--state", self.folder / "state", "--grace", self.grace]
        self.server = Server(self.build, self.folder, *options, "--config", self.folder / "config")
        self.manager = self.server.process
        self.family.awaited.add(self.manager.pid)
        await_log(self.server, re.escape(f"listening on {self.tls}"))

    def restart_manager(self):
        self.manager.kill()
        assert self.manager.wait() == -signal.SIGKILL, self.server.log()
        self.family.awaited.remove(self.manager.pid)
        # Its workers go on writing to it.
        (self.folder / "server.log").rename(self.folder / f"{time.monotonic_ns()}.log")
        self.start_manager()

    def start(self, remote=False, size=MIB, mode="idle"):
        settings = {"CULVERT_SPIN": "0"}
        if remote:
            settings |= {"CULVERT_SERVER": self.tls, "CULVERT_TOKEN": self.token}
        command = [self.build.program("checked-work"), random.getrandbits(32), size, mode]
        client = self.build.start(*command, env=self.server.client_environment(settings))
        self.family.awaited.add(client.pid)
        return client

    def finish(self, client):
        result = finish(client)
        self.family.awaited.remove(client.pid)
        assert not re.search(r"Sanitizer|runtime error:", result.stderr), result.stderr
        return result

    def await_ready(self, client):
        """Returns the free memory that it saw at its start."""
        assert select.select([client.stdout], [], [], PATIENCE)[0], "a client hung at its start"
        line = client.stdout.readline()
        assert line.startswith("ready"), self.finish(client).stderr + self.server.log()
        return int(line.split()[1])

    def running(self, *arguments, **options):
        client = self.start(*arguments, **options)
        self.await_ready(client)
        return client

    def assert_finishes_well(self, client):
        result = self.finish(client)
        assert (result.returncode, result.stderr) == (0, ""), self.server.log()
        assert int(result.stdout) >= 2

    def bystanders(self):
        return [self.running(remote, mode="busy") for remote in (False, True)]

    def settle(self):
        """Waits until only the manager is left, and returns its descriptors and the files."""
        wait_until(lambda: self.family.members() == {self.manager.pid}, "no process is left over")
        with socket.socket(socket.AF_UNIX) as probe:  # its refusal shows that the loop has turned
            probe.connect(str(self.server.socket))
            probe.sendall(b"no hello")
            read_to_end(probe)
        files = {path for path in self.folder.rglob("*") if path.suffix != ".log"}
        return len(os.listdir(f"/proc/{self.manager.pid}/fd")), files

    def settle_after_use(self):
        for client in self.bystanders():
            self.assert_finishes_well(client)
        return self.settle()

    def stop(self):
        """Returns the peak resident size of the largest among the manager and its children."""
        self.manager.terminate()
        ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
        wait_until(lambda: os.waitid(os.P_PID, self.manager.pid, ended), "the manager ends")
        _, status, usage = os.wait4(self.manager.pid, 0)
        self.manager.returncode = os.waitstatus_to_exitcode(status)
        logs = "".join(log.read_text(errors="replace") for log in self.folder.glob("*.log"))
        assert self.manager.returncode == 0, logs
        crash = re.search(r".*(Sanitizer|runtime error:|Segmentation|Abort|Bad system call)", logs)
        assert not crash, logs[crash.start() :][:5000]
        return usage.ru_maxrss * 1024


def site_starter(build, short_path):
    """A fixture: start_site(the lines of the tenant's section, the server's --grace)."""
    with contextlib.ExitStack() as cleanup:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)
        cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, files)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files[1], files[1]))
        family = cleanup.enter_context(Family())

        def start(limits="", grace="1h"):
            port = cleanup.enter_context(reserved_port())
            return Site(build, short_path, family, port, limits, grace)

        yield start


def read_to_end(connection):
    connection.settimeout(PATIENCE)
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while connection.recv(65536):
            pass
