"""Fixtures. CULVERT_BUILD lists the build folders to test, as PATH does (default: build)."""

import contextlib
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import ROOT, Build, Server  # noqa: E402
from ports import reserved_port  # noqa: E402
from tenants import Tenants  # noqa: E402

# A shell's background job ignores it, and so would every program that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

BUILDS = [
    Build(Path(folder).resolve())
    for folder in os.environ.get("CULVERT_BUILD", str(ROOT / "build")).split(":")
]


@pytest.fixture(scope="session", params=BUILDS, ids=lambda build: build.root.name)
def build(request):
    return request.param


# What `make check` leaves out: the slow files, and all ways but one of running each case.
SLOW = re.compile(
    r"test_(bench|differential|doctor|fuzz|install|mem|network|relay|several_servers|stress)\.py"
    r"|two_gibibytes|-(spinning|sync)\]|in_other_modes"
)


# What each sanitizer leaves to the other builds, so that `make test` stays short.
SPARED = {
    "address": re.compile(r"-spinning\]|in_other_modes|transcripts_agree.*-[34]-"),
    "thread": re.compile(r"-sync\]|in_other_modes|transcripts_agree.*-[234]-|tls.*sees_a_flag"),
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests")


def pytest_collection_modifyitems(config, items):
    """Only the concurrent tests are worth ThreadSanitizer's time."""

    def is_wanted(item):
        build = item.callspec.params.get("build") if hasattr(item, "callspec") else None
        sanitizer = build.sanitizers.split(",")[0] if build else ""
        if config.getoption("--quick") and SLOW.search(item.nodeid):
            return False
        if sanitizer in SPARED and SPARED[sanitizer].search(item.nodeid):
            return False
        return sanitizer != "thread" or item.get_closest_marker("concurrent")

    items[:] = filter(is_wanted, items)


@pytest.fixture
def short_path():
    """A temporary folder whose path leaves room for a socket's name, unlike tmp_path."""
    with tempfile.TemporaryDirectory(prefix="culvert-") as folder:
        yield Path(folder)


@pytest.fixture
def reserve_port():
    """Keeps ports until the test ends: reserve_port(), or reserve_port(hosts)."""
    with contextlib.ExitStack() as cleanup:
        yield lambda *hosts: cleanup.enter_context(reserved_port(*hosts))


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


@pytest.fixture
def start_tenants(build, start_server, short_path):
    """start_tenants(keys_of_alice, *options, env={...})"""
    return lambda *words, **more: Tenants(build, start_server, short_path, *words, **more)
