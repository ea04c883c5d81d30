"""Two network namespaces joined by a veth pair. They have no names, and end with their holders."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

# From the ranges for documentation. The namespaces have no other route.
ADDRESSES = {"server": ("192.0.2.1", "2001:db8::1"), "client": ("192.0.2.2", "2001:db8::2")}
DEVICE = "wire"


class Namespace:
    """`inside` is what to put before a command to run it here."""

    def __init__(self, *unshare: str):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.holder = subprocess.Popen([*unshare, "sh", "-c", "echo; exec cat"], text=True, **pipes)
        if not self.holder.stdout.readline():
            pytest.skip(f"cannot make a network namespace: {self.holder.communicate()[1].strip()}")
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        self.inside = ["nsenter", f"--target={self.holder.pid}", *user, "--net"]

    def ip(self, words: str) -> None:
        subprocess.run([*self.inside, "ip", *words.split()], check=True, capture_output=True)

    def processes(self) -> set[int]:
        """All that were started in here and still run, whoever their parent is by now."""
        ours, found = os.readlink(f"/proc/{self.holder.pid}/ns/net"), set()
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/net") == ours:
                    found.add(int(folder.name))
        return found - {self.holder.pid}

    def close(self) -> None:
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.holder.communicate()


class Network:
    def __init__(self, cleanup):
        if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
            pytest.skip(f"network namespaces need {missing[0]}, from util-linux or iproute2")
        user = ["--user", "--map-root-user"] if os.geteuid() else []
        self.server = Namespace("unshare", *user, "--net")
        cleanup.callback(self.server.close)
        self.client = Namespace(*self.server.inside, "unshare", "--net")
        cleanup.callback(self.client.close)
        try:
            peer = f"peer name {DEVICE} netns {self.client.holder.pid}"
            self.server.ip(f"link add name {DEVICE} type veth {peer}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a veth pair: {error.stderr.decode().strip()}")
        for side, namespace in ("server", self.server), ("client", self.client):
            namespace.ip(f"address add {ADDRESSES[side][0]}/24 dev {DEVICE}")
            namespace.ip("link set lo up")
            namespace.ip(f"link set {DEVICE} up")

    def add_ipv6(self) -> None:
        for side, namespace in ("server", self.server), ("client", self.client):
            try:
                namespace.ip(f"address add {ADDRESSES[side][1]}/64 dev {DEVICE} nodad")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"this kernel has no IPv6: {error.stderr.decode().strip()}")

    def set_link(self, state: str) -> None:
        """`down` loses every packet, and resets nothing."""
        self.server.ip(f"link set {DEVICE} {state}")
