# mypy: disable-error-code="import-not-found"
"""What the PyTorch workloads share. Run one with `cpu` as its argument to try it with no GPU."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

DEVICE = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda")
LEAST_RUNS = 3


def finish() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def report(name: str, work: Callable[[], object], steps: int, seconds: float = 3) -> None:
    """Prints the median time of a step. `work` does `steps` of them; its first run is not timed."""
    work()
    finish()
    times: list[float] = []
    while len(times) < LEAST_RUNS or sum(times) < seconds:
        start = time.perf_counter()
        work()
        finish()
        times.append(time.perf_counter() - start)
    print(f"metric {name} {statistics.median(times) / steps * 1e3:.4f} ms", flush=True)


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"wrong result: {problem}")
