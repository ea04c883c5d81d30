"""Starts servers and programs from a build folder."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pytest

ROOT = Path(__file__).resolve().parent.parent
SKIPPED = 77  # the exit status of a program that cannot test its subject here

# Every wait ends by this many seconds. It detects hangs, and is no measure of speed.
PATIENCE = int(os.environ.get("CULVERT_TEST_PATIENCE", "60"))

# The ways in which a client can run.
MODES = {
    "sleeping": {"CULVERT_SPIN": "0"},
    "spinning": {"CULVERT_SPIN": "1"},
    "sync": {"CULVERT_SYNC": "1"},
}

# The leak checker can crash on the thread-local storage of a library from dlopen.
ASAN_OPTIONS = "intercept_tls_get_addr=0"

Settings = Mapping[str, str] | None


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)


def await_log(server: Any, pattern: str) -> re.Match[str]:
    """A server never waits for its log, so a line may come after what it tells of."""

    def is_settled() -> object:
        return server.process.poll() is not None or re.search(pattern, server.log())

    wait_until(is_settled, f"the log has {pattern}")
    match = re.search(pattern, server.log())
    assert match, f"the server ended:\n{server.log()}"
    return match


def children_of(pid: int) -> set[int]:
    children = set()
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            children.update(map(int, listing.read_text().split()))
        except (FileNotFoundError, ProcessLookupError):
            continue  # the thread ended meanwhile
    return children


class Build:
    """A build folder, and the environment that its programs need."""

    def __init__(self, root: Path):
        self.root = root
        self.culvert = root / "bin/culvert"
        self.client_dir = root / "lib/culvert"
        self.sim_dir = root / "lib/culvert-sim"
        self.worker = root / "libexec/culvert/culvert-worker"
        self.sanitizers = self.cached("CULVERT_SANITIZE")

    def cached(self, name: str) -> str:
        """The value of a CMake variable."""
        cache = (self.root / "CMakeCache.txt").read_text()
        match = re.search(rf"^{name}:\w+=(.*)$", cache, re.MULTILINE)
        return match[1] if match else ""

    def program(self, name: str) -> Path:
        """One of the programs that tests/CMakeLists.txt builds."""
        return self.root / "tests" / name

    def environment(self, settings: Settings = None) -> dict[str, str]:
        """This process's environment without the developer's own settings, plus `settings`."""
        kept = {k: v for k, v in os.environ.items() if not k.startswith(("CULVERT_", "CUDA_"))}
        kept |= {"XDG_CONFIG_HOME": "/dev/null", "CULVERT_STATE": str(self.root / "tests/state")}
        sanitizers = {"ASAN_OPTIONS": ASAN_OPTIONS, "TSAN_OPTIONS": "atexit_sleep_ms=0"}
        return {**kept, **sanitizers, **(settings or {})}

    def preload(self, *shims: str) -> dict[str, str]:
        """What a program that was built without the sanitizer needs to load our libraries, and
        those of the tests' own that are named."""
        paths = [str(self.program(f"lib{shim}.so")) for shim in shims]
        if not self.sanitizers:
            return {"LD_PRELOAD": " ".join(paths)} if paths else {}
        library = "libtsan.so" if "thread" in self.sanitizers else "libasan.so"
        ask = [self.cached("CMAKE_C_COMPILER"), f"-print-file-name={library}"]
        runtime = subprocess.check_output(ask, text=True).strip()
        preloaded = " ".join([runtime, *paths])
        return {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": f"{ASAN_OPTIONS}:detect_leaks=0"}

    def start(self, *command: object, env: Settings = None) -> subprocess.Popen[str]:
        """Starts a command in a process group of its own, with pipes for all three streams."""
        return subprocess.Popen(
            [str(word) for word in command],
            env=self.environment(env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="backslashreplace",
            start_new_session=True,
        )

    def run(self, *command: object, env: Settings = None) -> subprocess.CompletedProcess[str]:
        return finish(self.start(*command, env=env))

    def run_on_simulator(
        self, *command: object, env: Settings = None
    ) -> subprocess.CompletedProcess[str]:
        """Runs a program that loads the simulated driver itself, with no culvert between."""
        return self.run(*command, env={"LD_LIBRARY_PATH": str(self.sim_dir), **(env or {})})


def finish(process: subprocess.Popen[str]) -> subprocess.CompletedProcess[str]:
    """Closes the input of a process from Build.start, and collects the rest of its output."""
    try:
        out, err = process.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        out, err = process.communicate()
        raise AssertionError(f"{process.args} hung\n{out}\n{err}") from None
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def assert_passes_silently(result: subprocess.CompletedProcess[str]) -> None:
    if result.returncode == SKIPPED:
        pytest.skip(result.stdout)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr


class Server:
    """A running server, on the simulator by default. Its clients use LD_LIBRARY_PATH alone."""

    def __init__(self, build: Build, folder: Path, *options: str, env: Settings = None):
        self.build = build
        self.socket = folder / "socket"
        self.address = f"unix:{self.socket}"
        self._log = folder / "server.log"
        self._clients: list[subprocess.Popen[str]] = []
        driver = [] if {"--driver", "--upstream"} & set(options) else ["--sim"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [build.culvert, "serve", *driver, "--listen", self.address, *options],
                env=build.environment(env),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(self._is_listening, "the server listens")

    def _is_listening(self) -> bool:
        assert self.process.poll() is None, f"the server ended:\n{self.log()}"
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def log(self) -> str:
        """What the manager and its workers have printed."""
        return self._log.read_text(errors="backslashreplace")

    def workers(self) -> set[int]:
        return children_of(self.process.pid)

    def client_environment(self, settings: Settings = None) -> dict[str, str]:
        ours = {"CULVERT_SERVER": self.address, "LD_LIBRARY_PATH": str(self.build.client_dir)}
        return {**ours, **(settings or {})}

    def start(self, *command: object, env: Settings = None) -> subprocess.Popen[str]:
        """Starts a client. It is killed with the server if it is still running by then."""
        self._clients.append(self.build.start(*command, env=self.client_environment(env)))
        return self._clients[-1]

    def run(self, *command: object, env: Settings = None) -> subprocess.CompletedProcess[str]:
        return finish(self.start(*command, env=env))

    def stop(self) -> None:
        for client in self._clients:
            if client.poll() is None:
                os.killpg(client.pid, signal.SIGKILL)
                client.communicate()
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            raise
        assert not re.search(r"Sanitizer|runtime error:", self.log()), self.log()
