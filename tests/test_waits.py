"""A wait saves its round trip where the program could not tell, and only there."""

import itertools
import json

import pytest
from tls_server import TlsServer

# How the wait for a small upload travels to a near worker, and to a remote one.
SCENES = {
    "upload_to_an_idle_device": ("queued", "queued"),
    "upload_after_another": ("queued", "queued"),
    "upload_from_pinned_memory": ("waiting", "queued"),
    "upload_beside_plain_work": ("waiting", "queued"),
    "upload_beside_work_of_another_context": ("waiting", "queued"),
    "upload_to_pool_memory": ("waiting", "queued"),
    "upload_beside_a_polling_kernel": ("waiting", "waiting"),
    "upload_beside_a_host_function": ("waiting", "waiting"),
    "upload_to_shared_memory": ("waiting", "waiting"),
}


def traced_calls(build, scene, settings, trace):
    result = build.run(build.program("cases"), scene, env=settings | {"CULVERT_TRACE": str(trace)})
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(trace.read_text().rstrip(",\n") + "]")


def last_wait(build, scene, settings, trace):
    calls = traced_calls(build, scene, settings, trace)
    *_, upload, wait = (call for call in calls if call["name"] in ("cvCopy", "cuStreamSynchronize"))
    assert (upload["name"], wait["name"]) == ("cvCopy", "cuStreamSynchronize")
    return wait["cat"]


@pytest.mark.parametrize("scene", SCENES)
def test_near(build, server, tmp_path, scene):
    settings = server.client_environment()
    assert last_wait(build, scene, settings, tmp_path / "trace") == SCENES[scene][0]


@pytest.mark.parametrize("scene", SCENES)
def test_remote(build, short_path, tmp_path, scene):
    with TlsServer(build, short_path) as server:
        settings = server.client_environment()
        assert last_wait(build, scene, settings, tmp_path / "trace") == SCENES[scene][1]


def test_a_device_wait_is_local_after_one_for_its_only_busy_stream(build, server, tmp_path):
    scene = "wait_for_the_only_busy_stream_and_then_the_device"
    calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    waits = [call["name"] for call in calls if "Synchronize" in call["name"]]
    assert waits[-2:] == ["cuCtxSynchronize", "cuStreamSynchronize"]


def test_what_may_have_changed_is_asked_again(build, server, tmp_path):
    scene = "ask_again_for_what_may_have_changed"
    calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    watched = "cuDeviceGetAttribute", "cuLaunchKernel"
    assert [(call["name"], call["cat"]) for call in calls if call["name"] in watched][-3:] == [
        ("cuDeviceGetAttribute", "waiting"),
        ("cuLaunchKernel", "waiting"),
        ("cuLaunchKernel", "queued"),
    ]


def waits_among(calls):
    return [call["name"] for call in calls if call["cat"] == "waiting"]


def test_a_repeated_capture_and_update_wait_only_for_its_graph(build, server, tmp_path):
    scene = "a_graph_is_captured_and_updated_again_and_again"
    calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    *_, before, last = (i for i, call in enumerate(calls) if "BeginCapture" in call["name"])
    assert waits_among(calls[before:last]) == [
        "cuStreamGetCaptureInfo_v3",
        "cuStreamSynchronize",
    ]


def test_a_repeated_step_with_a_pool_and_a_capture_makes_one_round_trip(
    build, short_path, tmp_path
):
    scene = "a_step_allocates_captures_updates_launches_frees_and_reads"
    with TlsServer(build, short_path) as server:
        calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    *_, before, last = (i for i, call in enumerate(calls) if "BeginCapture" in call["name"])
    assert waits_among(calls[before:last]) == ["cuStreamSynchronize"]


def test_a_small_block_is_allocated_again_without_the_worker(build, server, tmp_path):
    scene = "allocate_and_free_a_small_block_again_and_again"
    calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    names = [call["name"] for call in calls]
    assert (names.count("cuMemAlloc_v2"), names.count("cuMemFree_v2")) == (2, 1)


def test_the_node_of_a_launch_is_named_without_a_wait(build, server, tmp_path):
    scene = "the_last_nodes_of_a_capture_are_those_of_its_graph"
    calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    assert waits_among(calls).count("cuStreamGetCaptureInfo_v3") == 4  # of 66


def test_a_repeated_update_of_a_node_is_queued(build, server, tmp_path):
    scene = "a_kernel_node_is_updated_again_and_again"
    calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    updates = [call["cat"] for call in calls if "ExecKernelNodeSetParams" in call["name"]]
    assert updates == ["waiting", *["queued"] * 4, "waiting"]


def test_a_copy_node_that_moves_within_its_allocations_is_queued(build, server, tmp_path):
    scene = "a_copy_node_is_moved_along_an_array"
    calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    updates = [call["cat"] for call in calls if "ExecMemcpyNodeSetParams" in call["name"]]
    assert updates[:6] == ["waiting", *["queued"] * 5]


def test_a_queued_call_that_fails_in_a_capture_spoils_only_that(build, start_server):
    server = start_server(env={"CULVERT_SIM_FAIL": "cuLaunchKernel:2:2"})
    result = server.run(build.program("cases"), "lose_a_launch_in_a_capture")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_remote_kernel_of_cublas_takes_two_round_trips(build, short_path, tmp_path):
    with TlsServer(build, short_path) as server:
        settings = server.client_environment()
        calls = traced_calls(build, "kernels_are_prepared_as_cublas_does", settings, tmp_path / "t")
    waits = [name for name in waits_among(calls) if name != "cuLibraryGetKernel"]  # a refused one
    *_, before, last = (i for i, name in enumerate(waits) if name == "cuLaunchKernel")
    assert waits[before:last] == ["cuLaunchKernel", "cvCallAndBatch"]
    unloads = [call["cat"] for call in calls if call["name"] == "cuLibraryUnload"]
    assert unloads[:10] == ["queued"] * 10


def test_no_kernel_is_loaded_ahead_behind_work_that_waits(build, short_path, tmp_path):
    scene = "a_kernel_is_looked_up_while_work_waits_for_the_program"
    with TlsServer(build, short_path, env={"CULVERT_SIM_LOADS_WAIT": "1"}) as server:
        calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    assert "cvCallAndBatch" in waits_among(calls)


def test_a_remote_chain_of_launches_waits_only_to_be_instantiated(build, short_path, tmp_path):
    scene = "chains_of_launches_are_captured_as_pytorch_does"
    with TlsServer(build, short_path) as server:
        calls = traced_calls(build, scene, server.client_environment(), tmp_path / "trace")
    begins = [i for i, call in enumerate(calls) if "BeginCapture" in call["name"]]
    rounds = [waits_among(calls[a:b]) for a, b in itertools.pairwise(begins)]
    assert all(
        waits in (["cvInstantiate"], ["cvInstantiate", "cuCtxSynchronize"]) for waits in rounds
    )
    assert ["cvInstantiate"] in rounds  # the worker waits for the context only briefly


def test_remote_streams_are_made_in_batches(build, short_path, tmp_path):
    with TlsServer(build, short_path) as server:
        settings = server.client_environment()
        calls = traced_calls(build, "make_many_streams", settings, tmp_path / "trace")
    assert 0 < sum("Create" in name and "Stream" in name for name in waits_among(calls)) <= 12
    assert "cuStreamDestroy_v2" not in waits_among(calls)


def test_stats_say_why_a_call_waited(build, server):
    scene = "a_kernel_node_is_updated_again_and_again"
    result = server.run(build.program("cases"), scene, env={"CULVERT_STATS": "1"})
    reasons = {line.split()[1]: line for line in result.stderr.splitlines()}
    assert any(line.endswith("the first of its kind") for line in reasons.values())
    assert any(line.endswith("only the driver has the answer") for line in reasons.values())
