"""A server on the simulator that listens for TLS, with a tenant and that tenant's token."""

import re
import signal
import subprocess
from pathlib import Path

from harness import PATIENCE, Build, wait_until


class TlsServer:
    """`inside` is a command that puts it into a network namespace."""

    def __init__(self, build: Build, folder: Path, *options, host="127.0.0.1", inside=(), env=None):
        self.build = build
        self.endpoint = f"{host}:0"
        self._environment = build.environment(env)
        self._state = ["--state", folder / "state"]
        self._log = folder / "server.log"
        self._command = [*inside, build.culvert, "serve", "--sim", *self._state, *options]
        self.token = self.tokens("create", "tenant")
        self.start()

    def tokens(self, *words) -> str:
        result = self.build.run(self.build.culvert, "token", *words, *self._state)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def start(self) -> None:
        """A second start takes the port of the first."""
        with self._log.open("a") as log:
            before = len(self.log())
            self.process = subprocess.Popen(
                [*map(str, self._command), "--listen", f"tls://{self.endpoint}"],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

        def announced():
            assert self.process.poll() is None, f"the server ended:\n{self.log()}"
            return re.search(r"tls://(\S+:[1-9]\d*)\D", self.log()[before:])

        wait_until(announced, "the server listens")
        self.endpoint = announced()[1]

    def log(self) -> str:
        return self._log.read_text(errors="backslashreplace")

    def client_environment(self, endpoint=None, token=None) -> dict[str, str]:
        return {
            "CULVERT_SERVER": f"tls://{endpoint or self.endpoint}",
            "CULVERT_TOKEN": self.token if token is None else token,
            "LD_LIBRARY_PATH": str(self.build.client_dir),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.wait(PATIENCE)
        assert not re.search(r"Sanitizer|runtime error:", self.log()), self.log()
