"""Every process that a test has started, however far it has detached itself."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

from harness import children_of

PR_SET_CHILD_SUBREAPER = 36


def role_of(pid):
    """ "worker", "client-side" or "server-side" for a gateway, or else None."""
    try:
        program, *words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
        name = Path(f"/proc/{pid}/comm").read_text()
    except OSError:
        return None
    if program.endswith("culvert-gateway") and name != "culvert-token\n":
        return words[0]
    return "worker" if program.endswith("culvert-worker") else None


class Family:
    """While it is entered, orphans become this process's children. None outlives it."""

    def __enter__(self):
        self._strangers = children_of(os.getpid())
        self.awaited = set()  # their exit status is someone else's to collect
        assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        return self

    def __exit__(self, *_):
        self.awaited.clear()
        while members := self.members():
            for pid in members:
                self.kill(pid)
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)

    def members(self):
        """Collects the orphans that have ended, and lists the rest."""
        found = []
        for pid in children_of(os.getpid()) - self._strangers:
            if pid in self.awaited or not os.waitpid(pid, os.WNOHANG)[0]:
                found.append(pid)
        for pid in found:
            with contextlib.suppress(OSError):
                found.extend(children_of(pid))
        return set(found)

    def kill(self, pid):
        """False if it has ended meanwhile."""
        try:
            os.kill(pid, signal.SIGKILL)
        except ProcessLookupError:
            return False
        return True
