"""Fixtures. CULVERT_BUILD names the build folder under test (default: build)."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import ROOT, Build, Server  # noqa: E402


@pytest.fixture(scope="session")
def build():
    return Build(Path(os.environ.get("CULVERT_BUILD", ROOT / "build")).resolve())


@pytest.fixture
def short_path():
    """A temporary folder whose path leaves room for a socket's name, unlike tmp_path."""
    with tempfile.TemporaryDirectory(prefix="culvert-") as folder:
        yield Path(folder)


@pytest.fixture
def start_server(build, short_path):
    """Starts a server on the simulator: start_server(*options, env={...})."""
    with contextlib.ExitStack() as cleanup:

        def start(*options, env=None):
            server = Server(build, Path(tempfile.mkdtemp(dir=short_path)), *options, env=env)
            cleanup.callback(server.stop)
            return server

        yield start


@pytest.fixture
def server(start_server):
    return start_server()
