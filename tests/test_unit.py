"""Runs the C tests of unit/*.c, each in its own process."""

import re

import pytest
from harness import ROOT

LIMITS_NAMED = {
    "an_oversized_field_fails_the_message_for_good": "may have 2 GiB",
    "all_messages_share_one_limit": "in progress 4 GiB",
    "all_outputs_but_copies_share_a_small_limit": "256 MiB of outputs",
}
SEEDS = {"TEST": [0], "PROPERTY": [1, 2, 3]}


def unit_tests():
    for source in sorted(ROOT.glob("tests/unit/*.c")):
        marks = [pytest.mark.concurrent] if "pthread_create" in source.read_text() else []
        for kind, name in re.findall(r"^(TEST|PROPERTY)\((\w+)\)", source.read_text(), re.M):
            for seed in SEEDS[kind]:
                yield pytest.param(name, seed, marks=marks)


@pytest.mark.parametrize(("name", "seed"), list(unit_tests()))
def test_unit(build, name, seed):
    result = build.run(build.program("unit-tests"), name, seed)
    assert result.returncode == 0, result.stderr
    assert LIMITS_NAMED[name] in result.stderr if name in LIMITS_NAMED else not result.stderr
