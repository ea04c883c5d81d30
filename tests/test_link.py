"""Runs the C tests of link/*.c, each in its own process."""

import os
import re

import pytest
from harness import ROOT, assert_passes_silently

SEEDS = {"TEST": [0], "PROPERTY": range(1, 1 + int(os.environ.get("CULVERT_TEST_SEEDS", "3")))}

CASES = [
    (name, seed)
    for source in sorted(ROOT.glob("tests/link/*.c"))
    for kind, name in re.findall(r"^(TEST|PROPERTY)\((\w+)\)", source.read_text(), re.M)
    for seed in SEEDS[kind]
]


@pytest.mark.concurrent
@pytest.mark.parametrize(("name", "seed"), CASES)
def test_link(build, name, seed):
    assert_passes_silently(build.run(build.program("link-tests"), name, seed))
