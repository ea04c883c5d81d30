"""Answers that the client fetches ahead equal those of single calls, and save round trips."""

import re

import pytest

DEVICES = 3
SLOW_ATTRIBUTES = 5  # a local client leaves these until the program asks


@pytest.fixture
def server(start_server):
    return start_server(env={"CULVERT_SIM_DEVICES": str(DEVICES)})


@pytest.fixture
def newest(start_server):
    """Its driver has every attribute that the program asks for."""
    return start_server(env={"CULVERT_SIM_DEVICES": str(DEVICES), "CULVERT_SIM_CUDA": "13050"})


def answers(result):
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.splitlines()


def round_trips(build, server, *scene):
    result = server.run(build.program("round-trips"), *scene, env={"CULVERT_STATS": "1"})
    assert result.returncode == 0, result.stderr
    return int(re.search(r"(\d+) round trips", result.stderr)[1])


@pytest.mark.parametrize("scene", ["devices", "odd_device_questions"])
def test_device_facts_equal_those_of_single_calls(build, server, scene):
    command = build.program("round-trips"), scene
    in_order = {"CUDA_VISIBLE_DEVICES": "0,1,2"}
    singly = answers(server.run(*command, env=in_order | {"CULVERT_SYNC": "1"}))
    assert answers(server.run(*command, env=in_order)) == singly


@pytest.mark.parametrize(
    "scene",
    ["functions 2", "kernels 2", "clusters 40", "unloading 3", "relearning 40", "mistakes"]
    + ["tuned_kernels 2"]
    + [pytest.param(f"walk {seed}", marks=pytest.mark.concurrent) for seed in range(1, 9)],
)
def test_function_facts_equal_the_drivers(build, server, scene):
    command = build.program("round-trips"), *scene.split()
    native = answers(build.run_on_simulator(*command))
    assert answers(server.run(*command)) == native
    assert answers(server.run(*command, env={"CULVERT_SYNC": "1"})) == native


def test_device_facts_arrive_with_the_connection(build, newest):
    asking = round_trips(build, newest, "devices") - round_trips(build, newest, "kernels", 0)
    assert asking == DEVICES * SLOW_ATTRIBUTES


@pytest.mark.parametrize(
    ("scene", "each"),
    [
        ("functions", 3),  # the module, the function with its facts, the first launch
        ("tuned_functions", 4),  # and a setting
        ("kernels", 4),  # the library, the kernel, its facts, the first launch
        ("tuned_kernels", 4),  # the same, since its two settings are queued
        ("unused_kernels", 3),  # the library, the kernel, the setting: nothing that loads it
        ("clusters", 0),
        ("unloading", 3),  # loading, finding and unloading the other code
    ],
)
def test_round_trips_for_each_repeat(build, newest, scene, each):
    repeats = 10
    before, after = (round_trips(build, newest, scene, count) for count in (0, repeats))
    assert after - before == each * repeats
