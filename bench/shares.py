#!/usr/bin/env python3
"""Measures how two busy tenants, weighted 3:1, divide one GPU. It starts a server of its own.

    bench/shares.py                   every scenario, for ten seconds each
    bench/shares.py long:5 graphs     these, the first for five seconds

A tenant's part is its rate over the rate that the same load has alone.
"""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

BUILD = Path(__file__).resolve().parent.parent / "build"
SHARES = {"heavy": 3, "light": 1}
SETTLING_SECONDS = 0.2
START_SECONDS = 30


class Load(NamedTuple):
    microseconds: int
    nodes: int = 0
    waits: int = 0
    threads: int = 1
    pause: int = 0
    work: str = "kernel"
    processes: int = 1


SHORT = Load(20)
LONG = Load(100_000)
GRAPHS = Load(20, nodes=100)
WAITING = Load(20, waits=1)
SCENARIOS = {
    "short": (SHORT, SHORT),
    "long": (LONG, LONG),
    "graphs": (GRAPHS, GRAPHS),
    "mixed": (SHORT, LONG),
    "waiting": (WAITING, GRAPHS),
    "crowd": (SHORT, Load(1000, threads=2, processes=2)),
    **{work: (SHORT, Load(256, work=work)) for work in ("copy", "box", "fill")},
}


class Tenant:
    """The processes of one load. They stay off the GPU until they are told."""

    def __init__(self, command: list[str], count: int, cleanup: contextlib.ExitStack):
        self.processes = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            for _ in range(count)
        ]
        self.slowest_ns = 0  # the 99th percentile of its waits, between its last two answers
        cleanup.callback(self.end)

    def tell(self, word: str) -> tuple[int, float]:
        """Returns the number of kernels that have ended, and the time."""
        total = nanoseconds = 0
        for process in self.processes:
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(word, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                sys.exit(f"a load ended with status {process.wait()}")
            count, nanoseconds, self.slowest_ns = map(int, answer.split())
            total += count
        return total, nanoseconds / 1e9

    def end(self) -> None:
        for process in self.processes:
            if process.returncode is None:
                process.communicate()


def rates(tenants: list[Tenant], seconds: float) -> list[float]:
    for word in ("warm", "go"):
        for tenant in tenants:
            tenant.tell(word)
    time.sleep(SETTLING_SECONDS)
    word = "edge" if len(tenants) == 1 else "count"
    before = [tenant.tell(word) for tenant in tenants]
    time.sleep(seconds)
    after = [tenant.tell(word) for tenant in tenants]
    for tenant in tenants:
        tenant.end()
    return [(b[0] - a[0]) / (b[1] - a[1]) for a, b in zip(before, after, strict=True)]


@contextlib.contextmanager
def server(culvert: str, shares: dict[str, int], options: list[str]) -> Iterator[dict[str, str]]:
    """Yields each tenant's address."""
    with tempfile.TemporaryDirectory() as folder:
        sockets = {name: Path(folder, name) for name in shares}
        config = Path(folder, "tenants.ini")
        config.write_text(
            "".join(f"[tenant {n}]\nsocket = {sockets[n]}\nshare = {shares[n]}\n" for n in shares)
        )
        command = [culvert, "serve", "--config", str(config), "--state", f"{folder}/state"]
        command += [f"--listen=unix:{path}" for path in sockets.values()]
        with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL) as process:
            try:
                deadline = time.monotonic() + START_SECONDS
                while not all(path.exists() for path in sockets.values()):
                    if process.poll() is not None or time.monotonic() > deadline:
                        sys.exit("the server did not start")
                    time.sleep(0.01)
                yield {name: f"unix:{path}" for name, path in sockets.items()}
            finally:
                process.terminate()


def scenario(text: str) -> tuple[str, float]:
    name, _, seconds = text.partition(":")
    if name not in SCENARIOS:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(SCENARIOS)}")
    if not 0 < float(seconds or 1) < float("inf"):
        raise argparse.ArgumentTypeError(f"{seconds!r} is no positive number of seconds")
    return name, float(seconds or 10)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "scenarios", nargs="*", type=scenario, metavar="NAME[:SECONDS]", help=", ".join(SCENARIOS)
    )
    parser.add_argument("--culvert", default=str(BUILD / "bin/culvert"))
    parser.add_argument("--load", default=str(BUILD / "bench/share-load"))
    parser.add_argument("--sim", action="store_true", help="use the simulator")
    args = parser.parse_args()
    for program in (args.culvert, args.load):
        if not shutil.which(program):
            parser.error(f"{program} is no program; run `make`")
    args.scenarios = args.scenarios or [scenario(name) for name in SCENARIOS]
    return args


def main() -> None:
    args = parse_arguments()
    with contextlib.ExitStack() as cleanup:
        addresses = cleanup.enter_context(
            server(args.culvert, SHARES, ["--sim"] if args.sim else [])
        )

        def start(name: str, load: Load) -> Tenant:
            prefix = [args.culvert, "run", "--server", addresses[name], "--", args.load]
            return Tenant([*prefix, *map(str, load[:-1])], load.processes, cleanup)

        # All start at once, since a process takes longer to start than some are measured.
        pairs = [list(map(start, SHARES, SCENARIOS[name])) for name, _ in args.scenarios]
        loads = {load for name, _ in args.scenarios for load in SCENARIOS[name]}
        soloists = {load: start("heavy", load) for load in loads}
        for tenant in [*soloists.values(), *(tenant for pair in pairs for tenant in pair)]:
            tenant.tell("count")
        solo_seconds = max(seconds for _, seconds in args.scenarios) / 15
        alone = {load: rates([tenant], solo_seconds)[0] for load, tenant in soloists.items()}

        print("scenario  heavy  light  ratio  total  kernels a second alone")
        for (name, seconds), pair in zip(args.scenarios, pairs, strict=True):
            full = [alone[load] for load in SCENARIOS[name]]
            heavy, light = (r / f for r, f in zip(rates(pair, seconds), full, strict=True))
            ratio = heavy / light if light else float("inf")
            print(
                f"{name:8} {heavy:6.1%} {light:6.1%} {ratio:6.2f} {heavy + light:6.1%}",
                f" {full[0]:.1f}, {full[1]:.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
