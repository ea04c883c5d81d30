#!/usr/bin/env python3
"""Runs programs side by side, first natively and then as tenants, and compares how each fares.

    bench/neighbours.py                    every scenario, for three seconds each way
    bench/neighbours.py light decode       these

It gives the rate of the slowest program that waits for its steps, and the worst 99th percentile of
a step. The scenarios that decode need PyTorch.
"""

import argparse
import contextlib
import sys
from pathlib import Path

from shares import BUILD, Tenant, rates, server

SHARES = {"a": 1, "b": 1, "c": 1, "double": 2, "triple": 3}
LIGHT, BUSY = "LOAD 20 0 1 1 500", "LOAD 1000 0 0 1"
SCENARIOS = {
    "light": {"a": LIGHT, "b": LIGHT, "c": LIGHT},
    "light-weighted": {"a": LIGHT, "double": LIGHT, "triple": LIGHT},
    "beside-busy": {"a": LIGHT, "b": BUSY},
    "beside-weighty": {"a": LIGHT, "triple": BUSY},
    "decode": dict.fromkeys("abc", "DECODE eager"),
    "decode-graphs": dict.fromkeys("abc", "DECODE graph"),
}


def measure(tenants: list[Tenant], seconds: float) -> tuple[float, float]:
    waiting = [
        (r, t.slowest_ns)
        for r, t in zip(rates(tenants, seconds), tenants, strict=True)
        if t.slowest_ns
    ]
    return min(rate for rate, _ in waiting), max(slowest for _, slowest in waiting) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", metavar="NAME", help=", ".join(SCENARIOS))
    parser.add_argument("--build", type=Path, default=BUILD)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--sim", action="store_true", help="use the simulator")
    args = parser.parse_args()
    if unknown := set(args.scenarios) - SCENARIOS.keys():
        parser.error(f"{min(unknown)!r} is none of {', '.join(SCENARIOS)}")
    culvert = str(args.build / "bin/culvert")
    programs = {
        "LOAD": [str(args.build / "bench/share-load")],
        "DECODE": [sys.executable, str(Path(__file__).parent / "workloads/_decode_load.py")],
    }
    native = ["env", f"LD_LIBRARY_PATH={args.build}/lib/culvert-sim"] if args.sim else []
    print(f"{'':16} {'steps a second':^24} {'99th percentile, ms':^19}")
    print("scenario           native  tenants  ratio    native  tenants")
    with contextlib.ExitStack() as cleanup:
        addresses = cleanup.enter_context(server(culvert, SHARES, ["--sim"] if args.sim else []))

        def start(name: str, is_native: bool) -> list[Tenant]:
            tenants = []
            for tenant, load in SCENARIOS[name].items():
                program, *words = load.split()
                through = [culvert, "run", "--server", addresses[tenant], "--"]
                command = [*(native if is_native else through), *programs[program], *words]
                tenants.append(Tenant(command, 1, cleanup))
            return tenants

        for name in args.scenarios or SCENARIOS:
            ways = [start(name, is_native) for is_native in (True, False)]
            for tenant in (*ways[0], *ways[1]):
                tenant.tell("count")
            (rate, slowest), (own_rate, own_slowest) = (measure(way, args.seconds) for way in ways)
            row = f"{name:16} {rate:8.1f} {own_rate:8.1f} {own_rate / rate:6.2f}"
            print(row, f"{slowest:9.2f} {own_slowest:8.2f}", flush=True)


if __name__ == "__main__":
    main()
