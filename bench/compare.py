#!/usr/bin/env python3
"""Runs workloads natively and through culvert, in turns, and compares their medians.

    bench/compare.py                                 all of bench/workloads
    bench/compare.py --rounds 5 decode train_step
    bench/compare.py --through 'warm=build/bin/culvert run --server unix:/tmp/gpu --' my_own.py

A workload is a Python script, a CUDA source file or a program that prints lines of the form
`metric NAME VALUE UNIT`. The spread is the range of the runs, as a share of their median.
"""

import argparse
import contextlib
import json
import math
import os
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

BENCH = Path(__file__).resolve().parent
WORKLOADS = BENCH / "workloads"
CULVERT = BENCH.parent / "build/bin/culvert"
NATIVE = "native"


class WorkloadError(Exception):
    pass


@dataclass
class Metric:
    unit: str
    samples: dict[str, list[float]] = field(default_factory=dict)  # by way of running

    def median(self, way: str) -> float:
        return statistics.median(self.samples[way])

    def spread(self, way: str) -> float | None:
        values, middle = self.samples[way], self.median(way)
        return (max(values) - min(values)) / abs(middle) if middle and len(values) > 1 else None

    def ratio(self, way: str) -> float | None:
        if way == NATIVE or NATIVE not in self.samples or not self.median(NATIVE):
            return None
        return self.median(way) / self.median(NATIVE)


@dataclass
class Result:
    metrics: dict[str, Metric] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


def own_workloads() -> dict[str, Path]:
    paths = sorted([*WORKLOADS.glob("*.py"), *WORKLOADS.glob("*.cu")])
    return {path.stem: path for path in paths if not path.name.startswith("_")}


def run(command: list[str], timeout: float) -> str:
    """Returns the output. It goes to a file, since a daemon could keep a pipe open."""
    with tempfile.TemporaryFile("w+", errors="backslashreplace") as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            raise WorkloadError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise WorkloadError(f"no end after {timeout:g} s; raise --timeout") from None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    if status:
        raise WorkloadError(f"exit status {status}: {' | '.join(output.splitlines()[-2:])[-400:]}")
    return output


def command_for(workload: Path, python: str, scratch: Path) -> list[str]:
    if workload.suffix == ".py":
        return [python, str(workload)]
    if workload.suffix != ".cu":
        return [str(workload)]
    program = str(scratch / workload.stem)
    run(["nvcc", "-O2", "-o", program, str(workload)], timeout=600)
    return [program]


def read_metrics(output: str) -> list[tuple[str, float, str]]:
    metrics = []
    for line in output.splitlines():
        words = line.split()
        if len(words) != 4 or words[0] != "metric":
            continue
        try:
            value = float(words[2])
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise WorkloadError(f"the value is not a number in `{line}`")
        metrics.append((words[1], value, words[3]))
    if not metrics:
        raise WorkloadError("it printed no line of the form `metric NAME VALUE UNIT`")
    return metrics


def compare(workload: Path, ways: dict[str, list[str]], args: argparse.Namespace) -> Result:
    result = Result()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            command = command_for(workload, args.python, Path(scratch))
        except WorkloadError as error:
            return Result(failures={"build": str(error)})
        for turn in range(args.rounds):
            # Whichever goes second finds the GPU warm, so the order alternates too.
            for way in reversed(ways) if turn % 2 else ways:
                if way in result.failures:
                    continue
                try:
                    for name, value, unit in read_metrics(run(ways[way] + command, args.timeout)):
                        metric = result.metrics.setdefault(name, Metric(unit))
                        metric.samples.setdefault(way, []).append(value)
                except WorkloadError as error:
                    result.failures[way] = str(error)
    return result


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cell(metric: Metric, way: str) -> str:
    if way not in metric.samples:
        return "-"
    spread, ratio = metric.spread(way), metric.ratio(way)
    text = f"{metric.median(way):.4g}" + ("" if spread is None else f" ({spread:.0%})")
    return text + ("" if ratio is None else f" x{ratio:.2f}")


def print_row(title: str, cells: list[str]) -> None:
    print(f"{printable(title):44}" + "".join(f"{text:>24}" for text in cells), flush=True)


def print_result(name: str, result: Result, ways: list[str]) -> None:
    print_row(name, [])
    for title, metric in result.metrics.items():
        print_row(f"  {title} ({metric.unit})", [cell(metric, way) for way in ways])
    for way, failure in result.failures.items():
        print_row(f"  {way} FAILED: {failure}", [])


def as_json(result: Result) -> dict[str, object]:
    def figures(metric: Metric, way: str) -> dict[str, object]:
        return {
            "median": metric.median(way),
            "spread": metric.spread(way),
            "ratio": metric.ratio(way),
            "samples": metric.samples[way],
        }

    metrics = {
        name: {"unit": metric.unit, "ways": {way: figures(metric, way) for way in metric.samples}}
        for name, metric in result.metrics.items()
    }
    return {"metrics": metrics, "failures": result.failures}


def named_prefix(text: str) -> tuple[str, list[str]]:
    match = re.fullmatch(r"([a-z][a-z0-9-]*)=(.*)", text, re.DOTALL)
    name, command = (match[1], match[2]) if match else ("culvert", text)
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{error}; quote it as for a shell") from None
    if not words or name == NATIVE:
        raise argparse.ArgumentTypeError(f"give a command, under a name other than `{NATIVE}`")
    return name, words


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Path], dict[str, list[str]]]:
    own = own_workloads()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"files, or any of: {', '.join(own)}")
    parser.add_argument(
        "--through",
        action="append",
        type=named_prefix,
        metavar="[NAME=]COMMAND",
        help="what to put before the workload; may be repeated (default: `culvert run --`)",
    )
    parser.add_argument("--no-native", action="store_true", help="for a machine with no GPU")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each (default: 3)")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one run")
    parser.add_argument("--python", default=sys.executable, help="the Python that has PyTorch")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.timeout < math.inf:
        parser.error("--rounds and --timeout must be above 0")

    workloads = {name: own.get(name, Path(name).absolute()) for name in args.workloads} or own
    if missing := [name for name, path in workloads.items() if not path.is_file()]:
        parser.error(f"no workload {missing[0]!r}; name a file or one of: {', '.join(own)}")
    prefixes = args.through or [("culvert", [str(CULVERT), "run", "--"])]
    if len(dict(prefixes)) < len(prefixes):
        parser.error("give each --through its own name, as NAME=COMMAND")
    ways: dict[str, list[str]] = {} if args.no_native else {NATIVE: []}
    return args, workloads, ways | dict(prefixes)


def main() -> int:
    args, workloads, ways = parse_arguments()
    if not args.json:
        print_row(f"median (spread) of {args.rounds}, and ratio to native", list(ways))
    results = {}
    for name, path in workloads.items():
        results[name] = compare(path, ways, args)
        if not args.json:
            print_result(name, results[name], list(ways))
    if args.json:
        print(json.dumps({name: as_json(result) for name, result in results.items()}, indent=2))
    return int(any(result.failures for result in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
