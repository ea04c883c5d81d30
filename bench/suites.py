#!/usr/bin/env python3
"""Runs a project's tests natively and through culvert, and lists those that pass only natively.

    bench/suites.py cupy/tests/cupy_tests/cuda_tests
    bench/suites.py --pytest 'venv/bin/pytest -k "not large"' FOLDER

Each file runs in a process of its own, so a crash costs only that file. A test that skips counts as
failed. The exit status is 1 if bench/known-differences.txt does not explain every one.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

BENCH = Path(__file__).resolve().parent
PASSED = ""
# Their tests change a GPU's power limit and modes when they run as root.
SKIPPED_FOLDERS = {"nvml", "system"}


def outcome_of(case: ElementTree.Element) -> str:
    for child in case:
        if child.tag in ("failure", "error", "skipped"):
            return " ".join(f"{child.tag}: {child.get('message', '')}".split())
    return PASSED


def run_file(command: list[str], file: Path, seconds: float, log: Path) -> dict[str, str]:
    """Each test's outcome. There are none if the process crashed or ran out of time."""
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        report = Path(folder) / "report.xml"
        limited = ["timeout", "--kill-after=5", str(seconds), *command]
        subprocess.run(
            [*limited, f"--junitxml={report}", str(file)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            check=False,
        )
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else iter(())
        return {f"{c.get('classname')}::{c.get('name')}": outcome_of(c) for c in cases}


def read_patterns(path: Path) -> list[str]:
    lines = (line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="or a file")
    parser.add_argument("--pytest", default="pytest", help="the command, with any options")
    parser.add_argument("--build", type=Path, default=BENCH.parent / "build")
    parser.add_argument("--known", type=Path, default=BENCH / "known-differences.txt")
    parser.add_argument("--seconds", type=float, default=300, help="the limit for each file")
    parser.add_argument("--jobs", type=int, default=1, help="files at once")
    parser.add_argument("--logs", type=Path, help="a folder for pytest's output")
    parser.add_argument("--sim", action="store_true", help="use the simulated driver")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    native = pytest = shlex.split(args.pytest)
    if args.sim:
        native = ["env", f"LD_LIBRARY_PATH={args.build.resolve()}/lib/culvert-sim", *pytest]
    through = [os.fspath(args.build / "bin/culvert"), "run", *["--sim"] * args.sim, "--", *pytest]
    patterns = read_patterns(args.known)
    passed = differing = unexplained = 0
    files = [
        file
        for folder in args.folders
        for file in (sorted(folder.rglob("test_*.py")) if folder.is_dir() else [folder])
        if not SKIPPED_FOLDERS & set(file.resolve().parts)
    ]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        logs = args.logs or Path(scratch)
        logs.mkdir(parents=True, exist_ok=True)

        def compare(file: Path) -> tuple[list[str], dict[str, str]]:
            log = ".".join(file.with_suffix("").parts[-3:]).lstrip("/")
            natively = run_file(native, file, args.seconds, logs / f"{log}.native")
            wanted = [name for name, outcome in natively.items() if outcome == PASSED]
            got = run_file(through, file, args.seconds, logs / f"{log}.through") if wanted else {}
            return wanted, got

        for wanted, got in pool.map(compare, files):
            passed += len(wanted)
            for name in (name for name in wanted if got.get(name) != PASSED):
                line = f"{name} {got.get(name, 'no result')}"
                is_known = any(fnmatchcase(line, pattern) for pattern in patterns)
                differing += 1
                unexplained += not is_known
                print("known" if is_known else "NEW  ", line[:200], flush=True)
    if not passed:
        sys.exit(f"no test passes natively; run `{args.pytest}` on one file to see why")
    print(f"{passed - differing} of {passed} pass through culvert; {unexplained} unexplained")
    return int(unexplained > 0)


if __name__ == "__main__":
    sys.exit(main())
