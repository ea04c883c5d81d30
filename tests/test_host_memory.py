"""What culvert promises of host memory beyond what a case can state for NVIDIA's driver too."""

import re
from pathlib import Path

import pytest
from harness import ROOT, assert_passes_silently, finish
from test_programs import cases_in
from test_remote import remote as remote
from test_remote import run_case
from test_waits import traced_calls
from tls_server import TlsServer

USERFAULTFD = "323"
ON_HOST_CASES = [
    case
    for source in sorted(ROOT.glob("tests/programs/*_on_host.cu"))
    for case in re.findall(r"^ACTOR\((host_\w+)\)", source.read_text(), re.M)
]
UNSEEN_ADDRESSES = "in_two_halves", "in_a_packed_record", "that_was_registered_later"


@pytest.fixture(params=["server", "remote"])
def any_server(build, request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("way", UNSEEN_ADDRESSES)
def test_a_local_kernel_reaches_an_address_that_no_call_has_shown(server, way):
    result = run_case(server, f"store_through_an_address_{way}")
    assert (result.stdout, result.stderr) == ("0 77\n", "")


@pytest.mark.parametrize("way", UNSEEN_ADDRESSES)
def test_a_remote_kernel_faults_there_unless_the_mode_is_strict(remote, way):
    result = run_case(remote, f"store_through_an_address_{way}")
    (line,) = result.stderr.splitlines()
    assert result.stdout == "700 0\n" and "CULVERT_MIRROR=strict" in line
    result = run_case(remote, f"store_through_an_address_{way}", {"CULVERT_MIRROR": "strict"})
    assert (result.stdout, result.stderr) == ("0 77\n", "")


def test_a_free_that_holds_up_an_exposure_does_not_deadlock(build, short_path):
    with TlsServer(build, short_path, env={"CULVERT_SIM_EXCLUSIVE_FREES": "1"}) as server:
        result = run_case(server, "free_behind_an_upload_of_an_address")
    assert (result.stdout, result.stderr) == ("0 77\n", "")


@pytest.mark.parametrize("case", list(cases_in("own_pages.cu")))
def test_pages_move_where_userfaultfd_is_forbidden(build, server, case):
    if build.sanitizers:
        pytest.skip("the sanitizer's runtime must be loaded first")
    lesser = {
        "LD_PRELOAD": str(build.program("liblesser-kernel.so")),
        "CULVERT_TEST_MISSING_CALL": USERFAULTFD,
    }
    assert_passes_silently(run_case(server, case, lesser))


def test_freeing_pinned_memory_waits_for_every_context(any_server):
    assert_passes_silently(run_case(any_server, "free_pinned_memory_that_another_context_uses"))


def test_a_destroyed_graph_gives_back_what_it_borrowed(build, any_server):
    command = build.program("cases"), "let_graphs_come_and_go"
    client = build.start(*command, env=any_server.client_environment())
    counts = []
    for _ in range(3):
        assert client.stdout.readline() == "ready\n"
        counts.append(Path(f"/proc/{client.pid}/maps").read_text().count("culvert-registered"))
        print(file=client.stdin, flush=True)
    assert_passes_silently(finish(client))
    assert counts == [1, 2, 2]  # the latest launch's loan lasts until the next call


def test_a_capture_does_not_make_other_streams_wait(build, any_server, tmp_path):
    settings = any_server.client_environment()
    calls = traced_calls(build, "launch_beside_a_capture", settings, tmp_path / "trace")
    launches = [call["cat"] for call in calls if call["name"] == "cuLaunchKernel"]
    assert launches == ["waiting", "queued", "queued"]


def test_gpus_are_listed_before_the_cpu_as_accessors(server):
    assert run_case(server, "list_the_accessors_of_managed_memory").stdout == "0 -1 -2\n"


def test_a_large_prefetch_says_once_that_nothing_moves(server):
    result = run_case(server, "prefetch_much_managed_memory")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 0 and "stays on the host" in line


@pytest.mark.parametrize("case", ON_HOST_CASES)
def test_pools_and_mappings_of_host_memory(any_server, case):
    assert_passes_silently(run_case(any_server, case))


@pytest.mark.parametrize(
    "case",
    [
        "share_a_host_pool_with_a_child",
        "import_from_a_host_pool_before_any_context",
        "share_a_host_mapping_with_a_child",
    ],
)
def test_local_processes_share_them(server, case):
    assert_passes_silently(run_case(server, case))


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        ("share_a_host_pool_with_a_child", "share device memory instead"),
        ("share_a_host_mapping_with_a_child", "ask for no type of handle"),
    ],
)
def test_remote_processes_are_told_that_they_cannot(remote, case, remedy):
    result = run_case(remote, case, {"CULVERT_LOG": "info"})
    assert result.returncode != 0 and remedy in result.stderr
