"""A short, seeded run of each fuzzer. `make fuzzers` builds them beside the first build."""

import re
from pathlib import Path

import pytest
from conftest import BUILDS
from harness import ROOT

# How many inputs each tries, and the fewest edges that show that it gets past the first checks.
FUZZERS = {
    "config": (15000, 200),
    "handshake": (15000, 250),
    "image": (100000, 40),
    "link": (2000, 400),
    "packets": (3000, 600),
    "request": (30000, 1500),
}


@pytest.mark.parametrize("name", FUZZERS)
def test_a_seeded_run_finds_nothing(name, tmp_path):
    folder = Path(f"{BUILDS[0].root}-fuzz")
    if not folder.exists():
        pytest.skip("run `make fuzzers` first")
    runs, fewest_edges = FUZZERS[name]
    options = ["-seed=1", f"-runs={runs}", "-reload=0"]
    result = BUILDS[0].run(ROOT / "tests/fuzz/run", folder, name, tmp_path, *options)
    assert result.returncode == 0, result.stderr[-6000:]
    assert int(re.search(r"DONE +cov: (\d+)", result.stderr)[1]) >= fewest_edges
