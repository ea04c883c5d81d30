#!/usr/bin/env python3
"""Measures swapping on a GPU, against the rate of a pinned copy. It needs PyTorch.

Sizes are for a GPU of 80 GB. On a larger one, the rest is filled first.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

MODEL = Path(__file__).with_name("swap_model.py")
GIB = 1 << 30
IDLE_SECONDS = 2  # in which a client gets its swap ahead
CLEARING_SECONDS = 1  # the driver clears freed memory, and copies to the GPU slow down meanwhile


class Model:
    """A process of swap_model.py."""

    def __init__(self, prefix: list[str]):
        command = [*prefix, sys.executable, str(MODEL)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def tell(self, *words: object) -> None:
        print(*words, file=self.process.stdin, flush=True)

    def hear(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline() or sys.exit("a model has failed"))

    def ask(self, *words: object) -> Any:
        self.tell(*words)
        return self.hear()

    def end(self) -> None:
        if self.process.poll() is None:
            self.process.communicate()


class Bench:
    def __init__(self, culvert: Path, address: str, seconds: float):
        self.culvert, self.address, self.seconds = str(culvert), address, seconds
        self.rate = 0.0  # of a pinned copy to the GPU, in bytes a second

    def command(self, *words: object) -> str:
        line = [self.culvert, *map(str, words), "--server", self.address]
        return subprocess.check_output(line, text=True)

    @contextmanager
    def models(self, count: int) -> Iterator[list[Model]]:
        prefix = [self.culvert, "run", "--server", self.address, "--"]
        with ExitStack() as cleanup:
            models = [Model(prefix) for _ in range(count)]
            for model in models:
                cleanup.callback(model.end)
            yield models
        while json.loads(self.command("ps", "--json"))["clients"]:
            time.sleep(0.1)

    def row(self, model: Model) -> Any:
        pid = model.ask("pid")
        return next(
            r for r in json.loads(self.command("ps", "--json"))["clients"] if r["pid"] == pid
        )

    def report(self, name: str, seconds: float, size: float) -> None:
        copy = size / self.rate
        print(
            f"{name:32} {seconds:6.3f} s  {seconds / copy:5.2f} x the copy of {size / GIB:.1f} GiB",
            flush=True,
        )


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        sys.exit(f"wrong result: {got}, not {wanted}")


def measure_return(bench: Bench) -> None:
    with bench.models(2) as (model, crowd):
        model.ask("load", 20, 1)
        answer = model.ask("serve", 1)
        for pause in (0, *[CLEARING_SECONDS] * 3):
            crowd.ask("fill")
            row = bench.row(model)
            crowd.ask("empty")
            time.sleep(pause)
            seconds = timed(lambda: expect(model.ask("serve", 1), answer))
            name = "swap in and read" if pause else "swap in, just after a large free"
            bench.report(name, seconds, row["memory_swapped"])
        model.end()
    for pause, rounds in ((0, [", just after loading"]), (IDLE_SECONDS, ["", " again"])):
        with bench.models(1) as (model,):
            model.ask("load", 20, 1)
            worker = bench.row(model)["id"]
            time.sleep(pause)
            for name in rounds:
                for verb in ("suspend", "resume"):
                    seconds = timed(partial(bench.command, verb, worker))
                    bench.report(verb + name, seconds, 20 * GIB)
                expect(model.ask("serve", 1), answer)


def measure_switches(bench: Bench, pair: list[Model], order: str, name: str) -> None:
    switches = []
    for turn in range(10):
        model = pair[turn % 2]
        size = bench.row(model)["memory_swapped"]
        pair[1 - turn % 2].ask(order, 0)
        first = timed(lambda m=model: m.ask(order, 0))  # type: ignore[misc]
        switches.append((first - timed(lambda m=model: m.ask(order, 0)), size))  # type: ignore[misc]
    bench.report(name, *map(statistics.median, zip(*switches[2:], strict=True)))


def measure_pair(bench: Bench) -> None:
    with bench.models(2) as pair:
        answers = []
        for seed, model in enumerate(pair):  # each alone first
            model.ask("load", 50, seed)
            answers.append([model.ask("train", 0) for _ in range(3)] + [model.ask("serve", 1)])
            steps, seconds = model.ask("busy", bench.seconds / 8)
            model.ask("empty")
        for seed, model in enumerate(pair):
            model.ask("load", 50, seed)
        together = [[model.ask("train", 0) for model in pair] for _ in range(3)]
        together.append([model.ask("serve", 1) for model in pair])
        expect([list(results) for results in zip(*together, strict=True)], answers)
        measure_switches(bench, pair, "serve", "switch, nothing changed")
        measure_switches(bench, pair, "train", "switch, everything changed")
        began = time.perf_counter()
        for model in pair:
            model.tell("busy", bench.seconds)
        counts = [model.hear()[0] for model in pair]
        share = sum(counts) / (time.perf_counter() - began) / (steps / seconds)
        print(f"{'both busy':32} {share:6.1%} of one alone, in steps {counts}", flush=True)


def native_answers() -> list[list[int]]:
    native, answers = Model([]), []
    for seed in range(6):
        native.ask("load", 20, seed)
        answers.append([native.ask("serve", prompt) for prompt in range(3)])
        native.ask("empty")
    native.end()
    return answers


def measure_six(bench: Bench, load_at_once: bool) -> None:
    with bench.models(6) as models:
        answers = native_answers()
        for seed, model in enumerate(models):
            model.tell("load", 20, seed)
            if not load_at_once:
                model.hear()
        for model in models if load_at_once else []:
            model.hear()
        chance, times = random.Random(6), []
        for _ in range(40):
            index, prompt = chance.randrange(6), chance.randrange(3)
            began = time.perf_counter()
            expect(models[index].ask("serve", prompt), answers[index][prompt])
            times.append(time.perf_counter() - began)
        print(
            f"{'six models, 40 requests':32} all right; mean {statistics.mean(times):.3f} s, "
            f"median {statistics.median(times):.3f} s, longest {max(times):.3f} s",
            flush=True,
        )


SCENARIOS: dict[str, Callable[[Bench], None]] = {
    "return": measure_return,
    "pair": measure_pair,
    "six": partial(measure_six, load_at_once=False),
    "six-at-once": partial(measure_six, load_at_once=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--swap", default="80G", help="the server's --swap")
    parser.add_argument("--seconds", type=float, default=25, help="for which both are busy")
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)} (default: all)")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario `{min(unknown)}`")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        bench = Bench(options.build / "bin/culvert", f"unix:{folder}/socket", options.seconds)
        serve = ["serve", "--listen", bench.address, "--state", folder, "--swap", options.swap]
        server = cleanup.enter_context(subprocess.Popen([bench.culvert, *serve]))
        cleanup.callback(server.terminate)
        native = Model([])
        cleanup.callback(native.end)
        bench.rate = native.ask("rate", 0)
        duplex = native.ask("rate", 1)
        if not native.ask("leave", 80 * GIB):
            native.end()
        print(f"{'pinned copy':32} {bench.rate / 1e9:6.1f} GB/s", flush=True)
        print(f"{'the same, both ways at once':32} {duplex / 1e9:6.1f} GB/s each", flush=True)
        for name in options.scenarios or SCENARIOS:
            SCENARIOS[name](bench)


if __name__ == "__main__":
    main()
