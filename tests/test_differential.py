"""Random call sequences give the same results on the driver and through culvert."""

import itertools
import os

import pytest
from harness import MODES
from test_host_memory import any_server as any_server
from test_remote import remote as remote

STEPS = 400
SEEDS = range(1, 1 + int(os.environ.get("CULVERT_TEST_SEEDS", "4")))


def transcript_of(result):
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.splitlines()


def first_difference(direct, forwarded):
    for number, (wanted, got) in enumerate(itertools.zip_longest(direct, forwarded)):
        if wanted != got:
            lead_up = "\n".join(direct[max(0, number - 15) : number])
            return f"line {number + 1} is '{got}', not '{wanted}', after\n{lead_up}"
    return None


@pytest.mark.concurrent
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("seed", SEEDS)
def test_transcripts_agree(build, any_server, seed, mode):
    slowdown = 10 if "thread" in build.sanitizers else 3 if build.sanitizers else 1
    command = build.program("differential"), seed, STEPS // slowdown
    direct = transcript_of(build.run_on_simulator(*command))
    forwarded = transcript_of(
        build.run(*command, env=any_server.client_environment() | MODES[mode])
    )
    difference = first_difference(direct, forwarded)
    assert difference is None, difference


def test_a_transcript_depends_on_its_seed_alone_and_has_refusals(build):
    first, again, other = (
        transcript_of(build.run_on_simulator(build.program("differential"), seed, STEPS))
        for seed in (1, 1, 2)
    )
    assert first == again != other
    launches = {line.split(" = ")[1] for line in first if line.startswith("cuLaunchKernel")}
    assert launches == {"0", "1"}


def test_a_lost_call_shows_as_a_difference(build, start_server):
    server = start_server(env={"CULVERT_SIM_FAIL": "cuMemsetD32Async:3:999"})
    command = build.program("differential"), 1, STEPS // 4
    direct = transcript_of(build.run_on_simulator(*command))
    forwarded = transcript_of(server.run(*command, env=MODES["sync"]))
    assert "= 999" in first_difference(direct, forwarded)
