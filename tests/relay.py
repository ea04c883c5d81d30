"""Drives bench/relay.c."""

import queue
import threading

from harness import PATIENCE, Build


class Relay:
    """A running relay. `inside` is a command that puts it into a network namespace."""

    def __init__(self, build: Build, upstream: str, *options, listen="127.0.0.1:0", inside=()):
        command = [build.root / "bench/relay", "--commands", "--listen", listen]
        self.process = build.start(*inside, *command, "--upstream", upstream, *options)
        first = self.process.stdout.readline()
        assert first.startswith("listening on "), self.process.communicate()
        self.address = first.split()[-1]
        self.port = int(self.address.rpartition(":")[2])
        self.cuts: list[str] = []
        self._answers = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            (self.cuts.append if line.startswith("cut ") else self._answers.put)(line.strip())

    def command(self, line: str) -> None:
        """Returns once it has taken effect, and `cuts` is up to date."""
        print(line, file=self.process.stdin, flush=True)
        assert self._answers.get(timeout=PATIENCE) == "ok"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.stdin.close()
            self._reader.join(PATIENCE)
            self.process.kill()
            assert self.process.stderr.read() == ""
