"""Checks every call's marshalling against the echo driver. echo/README.md says how."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, Server, assert_passes_silently, await_log

NOT_SUPPORTED = 801
MODES = {"waiting": {"CULVERT_SYNC": "1"}, "shortcuts": {}}
QUIET = {"CULVERT_LOG": "error"}
AREAS = sorted(path.stem for path in ROOT.glob("api/cuda/*.api") if path.stem != "unsupported")
CASE_SOURCES = "\n".join(path.read_text() for path in sorted(ROOT.glob("tests/echo/caller/*.c")))

# These never reach a driver. Each names the file and the test that covers it.
LOCAL_CALLS = {
    "cuDriverGetVersion": ("programs/contexts.cu", "only_the_version_is_known_before_init"),
    "cuGetErrorName": ("programs/contexts.cu", "only_the_version_is_known_before_init"),
    "cuGetExportTable": ("test_programs.py", "test_static_runtime"),
    "cuGetProcAddress": ("test_programs.py", "test_older_runtimes"),
    "cuGetProcAddress_v2": ("test_symbols.py", "test_each_typedef_finds_an_export_of_its_own_type"),
}


def cases(macro):
    return re.findall(rf"^{macro}\((\w+)\)", CASE_SOURCES, re.MULTILINE)


@contextlib.contextmanager
def serving_echo(build):
    with tempfile.TemporaryDirectory(prefix="culvert-") as folder:
        # The caller's handles and addresses are made up, so a confined worker would refuse them.
        echo = str(build.program("echo/libcuda.so.1"))
        server = Server(build, Path(folder), "--no-confine", "--driver", echo)
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture
def server(build):
    with serving_echo(build) as started:
        yield started


def run_directly(build, *arguments, env=None):
    settings = {"LD_LIBRARY_PATH": str(build.program("echo")), **(env or {})}
    return build.run(build.program("echo-caller"), *arguments, env=settings)


def trials_in(result):
    assert (result.returncode, result.stderr) == (0, ""), result.stdout[-1000:] + result.stderr
    return re.split(r"^try ", result.stdout, flags=re.MULTILINE)[1:]


def compare(build, server, mode, *arguments):
    """Runs the caller both ways, and returns the trials that they agree on: all of them."""
    native = trials_in(run_directly(build, *arguments, env=MODES[mode]))
    caller = build.program("echo-caller")
    forwarded = trials_in(server.run(caller, *arguments, env=MODES[mode] | QUIET))
    first_differences = {}
    for expected, got in zip(native, forwarded, strict=True):
        if expected != got:
            report = f"directly: {expected}through culvert: {got}"
            first_differences.setdefault(expected.split()[0], report)
    if first_differences:
        pytest.fail("\n".join(first_differences.values()), pytrace=False)
    assert native
    return native


@pytest.fixture(scope="module")
def generated(build):
    """The area of each symbol that has generated trials."""
    listing = build.run(
        build.program("echo-caller"), "list", env={"LD_LIBRARY_PATH": str(build.client_dir)}
    )
    assert_passes_silently(listing)
    return dict(line.split() for line in listing.stdout.splitlines())


@pytest.fixture(scope="module")
def exported(build):
    command = ["nm", "--dynamic", "--defined-only", build.client_dir / "libcuda.so.1"]
    return set(re.findall(r" T (cu\w+)", subprocess.check_output(command, text=True)))


@pytest.fixture(scope="module")
def unsupported(exported):
    described = (ROOT / "api/cuda/unsupported.api").read_text()
    names = set(re.findall(r"^- (\w+) unsupported=", described, re.MULTILINE))
    return {symbol for symbol in exported if re.sub("_pt(ds|sz)$", "", symbol) in names}


@pytest.mark.parametrize("area", AREAS)
def test_generated_calls(build, server, generated, area):
    trials = compare(build, server, "waiting", "area", area)
    reached = {trial.split()[0] for trial in trials if "  driver: " in trial}
    assert reached == {symbol for symbol in generated if generated[symbol] == area}


@pytest.mark.parametrize("area", AREAS)
def test_generated_calls_when_remembered_or_deferred(build, server, area):
    compare(build, server, "shortcuts", "area", area)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", cases("CASE"))
def test_case(build, server, case, mode):
    compare(build, server, mode, "case", case)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", cases("CLIENT_CASE"))
def test_client_case(build, server, case, mode):
    caller = build.program("echo-caller")
    assert_passes_silently(server.run(caller, "case", case, env=MODES[mode] | QUIET))


def test_unsupported_calls_are_refused_and_named_once(build, server, unsupported):
    names = sorted(unsupported)
    result = server.run(build.program("echo-caller"), "refused", *names)
    assert result.stdout.splitlines() == [f"{n} {NOT_SUPPORTED} {NOT_SUPPORTED}" for n in names]
    assert re.findall(r"(\w+) is not supported: ", result.stderr) == names != []


def test_every_exported_symbol_is_checked(exported, generated, unsupported):
    by_hand = set(re.findall(r"(?:TRY\(|EXPECT\(\w+, )(cu\w+)", CASE_SOURCES))
    assert exported == generated.keys() | by_hand | LOCAL_CALLS.keys() | unsupported
    for file, test in LOCAL_CALLS.values():
        assert test in (ROOT / "tests" / file).read_text()


@pytest.fixture(scope="module")
def requests(build, tmp_path_factory):
    """A file of the requests that the client really sends."""
    path = tmp_path_factory.mktemp("echo") / "requests"
    settings = MODES["waiting"] | QUIET | {"ECHO_REQUESTS": str(path)}
    with serving_echo(build) as server:
        assert_passes_silently(
            server.run(build.program("echo-caller"), "area", "all", env=settings)
        )
    return path


@pytest.mark.parametrize("way", ["cut", "altered"])
def test_a_worker_outlives_spoilt_batches(build, server, tmp_path, way):
    path = tmp_path / "requests"
    settings = QUIET | {"ECHO_REQUESTS": str(path), "CULVERT_STATS": "1"}
    recording = server.run(build.program("echo-caller"), "area", "functions", env=settings)
    assert "cvBatch" in recording.stderr
    result = server.run(build.program("echo-replayer"), way, path)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr + server.log()


@pytest.mark.parametrize("way", ["cut", "altered"])
def test_a_worker_outlives_spoilt_requests(build, server, requests, way):
    result = server.run(build.program("echo-replayer"), way, requests)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr + server.log()
    numbered = re.findall(r"CALL_c[uv]", (build.root / "generated/call_numbers.h").read_text())
    assert int(result.stdout.split()[0]) > 0.9 * len(numbered), "too few calls were recorded"


def test_unknown_calls_are_answered(build, server):
    assert_passes_silently(server.run(build.program("echo-replayer"), "unknown"))


@pytest.mark.parametrize("way", ["short", "ragged", "huge", "follows"])
def test_an_impossible_header_ends_only_its_worker(build, server, way):
    assert_passes_silently(server.run(build.program("echo-replayer"), way))
    await_log(server, "a worker is ending: a message")
    compare(build, server, "waiting", "area", "devices")
