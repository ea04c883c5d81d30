#!/usr/bin/env python3
"""Runs workloads natively, over TLS on loopback, and through relays that add a round-trip time.

    bench/remote.py decode train_step
    bench/remote.py --rtt 0,1 --build /tmp/build --client-prefix 'taskset -c 0-7' my_own.py

It starts a server of its own with a new token, and ends it afterwards. A delay of 0 is loopback
with no relay. Workloads are as for compare.py. For a metric that is a time, a second row gives the
time above native as a number of round trips.
"""

import argparse
import contextlib
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import compare
from compare import NATIVE, Metric, Result, WorkloadError

BUILD = compare.BENCH.parent / "build"
START_TIMEOUT_S = 60
MILLISECONDS = {"s": 1e3, "ms": 1.0, "us": 1e-3}


@dataclass
class Link:
    """A way to the server, and what was measured of it."""

    prefix: list[str]
    round_trip_ms: float
    rate: float  # GB/s: one plain stream on loopback, or several through a relay


@contextlib.contextmanager
def listening(command: list[str], log: Path, announcement: str) -> Iterator[str]:
    """Keeps a server running, and gives the HOST:PORT that it prints after `announcement`."""
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
        )
    with process:
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            pattern = announcement + r"(127\.0\.0\.1:[1-9]\d*)\D"
            while not (found := re.search(pattern, log.read_text(errors="replace"))):
                if process.poll() is not None or time.monotonic() > deadline:
                    text = log.read_text(errors="replace")
                    raise WorkloadError(f"{command[0]} did not start: {text.strip()}")
                time.sleep(0.02)
            yield found[1]
        finally:
            process.send_signal(signal.SIGINT)


def open_links(args: argparse.Namespace, cleanup: contextlib.ExitStack) -> dict[str, Link]:
    culvert, relay = str(args.build / "bin/culvert"), str(args.build / "bench/relay")
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="culvert-")))
    state = ["--state", str(folder / "state")]
    created = subprocess.run(
        [culvert, "token", "create", "bench", *state], capture_output=True, text=True
    )
    if created.returncode:
        raise WorkloadError(f"cannot create a token: {created.stderr.strip()}")
    os.environ["CULVERT_TOKEN"] = created.stdout.strip()
    serve = [culvert, "serve", "--listen", "tls://127.0.0.1:0", *state, *args.serve_options]
    server = cleanup.enter_context(listening(serve, folder / "server.log", "tls://"))

    links = {}
    for rtt in args.rtt:
        shape = ["--rtt", str(rtt), *(["--mbit", str(args.mbit)] if args.mbit else [])]
        measure = [relay, "--measure", "--seconds", str(args.link_seconds), *shape]
        output = compare.run(measure, args.timeout)
        figures = {name: value for name, value, _ in compare.read_metrics(output)}
        if rtt or args.mbit:
            start = [relay, "--commands", "--listen", "127.0.0.1:0", "--upstream", server, *shape]
            address = cleanup.enter_context(listening(start, folder / f"{rtt}.log", "on "))
            name, measured = f"{rtt:g}ms", ("relayed_round_trip", "relayed_streams")
        else:
            name, measured, address = "loopback", ("plain_round_trip", "plain_stream"), server
        prefix = [*args.client_prefix, culvert, "run", "--server", f"tls://{address}", "--"]
        links[name] = Link(prefix, figures[measured[0]], figures[measured[1]])
    return links


def added_round_trips(metric: Metric, links: dict[str, Link]) -> dict[str, float]:
    if metric.unit not in MILLISECONDS or NATIVE not in metric.samples:
        return {}
    scale, native = MILLISECONDS[metric.unit], metric.median(NATIVE)
    return {
        way: (metric.median(way) - native) * scale / link.round_trip_ms
        for way, link in links.items()
        if way in metric.samples
    }


def print_figures(title: str, figures: dict[str, float], ways: list[str], form: str) -> None:
    compare.print_row(title, [f"{figures[way]:{form}}" if way in figures else "-" for way in ways])


def print_result(name: str, result: Result, links: dict[str, Link], ways: list[str]) -> None:
    compare.print_result(name, result, ways)
    for title, metric in result.metrics.items():
        if added := added_round_trips(metric, links):
            print_figures(f"  {title}, in added round trips", added, ways, "+.2f")


def delays(text: str) -> list[float]:
    try:
        values = [float(word) for word in text.split(",")]
    except ValueError:
        values = [math.nan]
    if not all(0 <= value <= 1000 for value in values):
        raise argparse.ArgumentTypeError("give milliseconds from 0 to 1000, as in 0,0.3,1")
    return list(dict.fromkeys(values))


def parse_arguments() -> tuple[argparse.Namespace, dict[str, Path]]:
    own = compare.own_workloads()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", help=f"files, or any of: {', '.join(own)}")
    add("--rtt", type=delays, default="0,0.3,1,10", help="delays in ms (default: %(default)s)")
    add("--mbit", type=float, help="a cap on every link, in Mbit/s each way")
    add("--build", type=Path, default=BUILD, help="the build folder, or a copy of it")
    add("--client-prefix", type=shlex.split, default=[], help="what to put before `culvert run`")
    add("--serve-options", type=shlex.split, default=[], help="as in --serve-options=--sim")
    add("--link-seconds", type=float, default=0.5, help="the length of each measurement of a link")
    add("--no-native", action="store_true", help="for a machine with no GPU")
    add("--rounds", type=int, default=3, help="runs of each (default: 3)")
    add("--timeout", type=float, default=300, help="seconds for one run")
    add("--python", default=sys.executable, help="the Python that has PyTorch")
    add("--json", action="store_true", help="print JSON in place of a table")
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.timeout < math.inf:
        parser.error("--rounds and --timeout must be above 0")
    args.build = args.build.absolute()
    for program in "bin/culvert", "bench/relay":
        if not os.access(args.build / program, os.X_OK):
            parser.error(f"{args.build} has no {program}; run `make`, or give --build")
    workloads = {name: own.get(name, Path(name).absolute()) for name in args.workloads} or own
    if missing := [name for name, path in workloads.items() if not path.is_file()]:
        parser.error(f"no workload {missing[0]!r}; name a file or one of: {', '.join(own)}")
    return args, workloads


def measure(args: argparse.Namespace, workloads: dict[str, Path], links: dict[str, Link]) -> bool:
    ways: dict[str, list[str]] = {} if args.no_native else {NATIVE: []}
    ways |= {way: link.prefix for way, link in links.items()}
    round_trips = {way: link.round_trip_ms for way, link in links.items()}
    rates = {way: link.rate for way, link in links.items()}
    if not args.json:
        compare.print_row(f"median (spread) of {args.rounds}, and ratio to native", list(ways))
        print_figures("round trip of plain TCP (ms)", round_trips, list(ways), ".3f")
        print_figures("its rate: 1 stream, or 9 relayed (GB/s)", rates, list(ways), ".3g")
    results = {}
    for name, path in workloads.items():
        results[name] = compare.compare(path, ways, args)
        if not args.json:
            print_result(name, results[name], links, list(ways))
    if args.json:
        reports = {name: compare.as_json(result) for name, result in results.items()}
        report = {"round_trip_ms": round_trips, "tcp_gb_per_s": rates, "workloads": reports}
        print(json.dumps(report, indent=2))
    return not any(result.failures for result in results.values())


def main() -> int:
    args, workloads = parse_arguments()
    with contextlib.ExitStack() as cleanup:
        return int(not measure(args, workloads, open_links(args, cleanup)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so the server ends
    try:
        sys.exit(main())
    except WorkloadError as error:
        sys.exit(f"remote.py: {compare.printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
