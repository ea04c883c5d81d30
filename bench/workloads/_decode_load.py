# mypy: disable-error-code="import-not-found"
"""Decodes for ever, `eager` or from a `graph`, and obeys the lines that bench/share_load.c does."""

import os
import sys
import threading
import time

import torch
from _transformer import LAYERS, VOCABULARY, Transformer

torch.set_grad_enabled(False)
with torch.device("cuda"):
    model = Transformer().eval()
    prompt_cache: list[list[torch.Tensor]] = [[] for _ in range(LAYERS)]
    token = model(torch.randint(VOCABULARY, (1, 16)), prompt_cache)[:, -1:].argmax(-1)
waits: list[int] = []


def step() -> None:
    token.copy_(model(token, [list(layer) for layer in prompt_cache]).argmax(-1))


step()
launch = step
if sys.argv[1] == "graph":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    launch = graph.replay


@torch.no_grad()  # type: ignore[untyped-decorator]
def decode() -> None:
    while True:
        began = time.monotonic_ns()
        launch()
        token.item()
        waits.append(time.monotonic_ns() - began)


reported = 0
for line in sys.stdin:
    if line == "go\n":
        threading.Thread(target=decode, daemon=True).start()
    latest = sorted(waits[reported:]) or [0]
    print(reported := len(waits), time.monotonic_ns(), latest[len(latest) * 99 // 100], flush=True)
os._exit(0)
