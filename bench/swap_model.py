"""A model of a given size for swap.py. Each line of input is an order, and gets a line of JSON."""

# mypy: disable-error-code="import-not-found"
import json
import os
import sys
import time

import torch

GIB = 1 << 30
WIDTH = 16384  # so a layer takes half a GiB
BATCH = 16


class Model:
    def __init__(self) -> None:
        self.layers: list[torch.Tensor] = []
        self.graph: torch.cuda.CUDAGraph | None = None

    def pid(self) -> int:
        return os.getpid()

    def forward(self) -> torch.Tensor:
        state = self.input
        for layer in self.layers:
            state = torch.nn.functional.layer_norm(state @ layer, [WIDTH])
        return state

    def load(self, gibibytes: float, seed: float) -> None:
        torch.manual_seed(seed)
        shape = {"device": "cuda", "dtype": torch.bfloat16}
        self.layers = [torch.randn(WIDTH, WIDTH, **shape) for _ in range(int(2 * gibibytes))]
        self.input = torch.ones(BATCH, WIDTH, **shape)
        self.forward()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = self.forward()
        torch.cuda.synchronize()

    def serve(self, prompt: float) -> int:
        """Reads every weight, and returns a sum of the output's bits."""
        assert self.graph
        self.input.copy_(torch.arange(WIDTH, device="cuda").mul(prompt + 1).sin())
        self.graph.replay()
        return int(self.output.view(torch.int16).sum())

    def train(self, prompt: float) -> int:
        """Changes every weight too."""
        for layer in self.layers:
            layer.mul_(-0.5).add_(0.25)
        return self.serve(prompt)

    def busy(self, seconds: float) -> tuple[int, float]:
        steps, began = 0, time.perf_counter()
        while time.perf_counter() < began + seconds:
            self.train(steps)
            steps += 1
        return steps, time.perf_counter() - began

    def fill(self) -> None:
        self.leave(256 << 20)

    def leave(self, size: float) -> int:
        """Takes all but so many bytes."""
        surplus = max(torch.cuda.mem_get_info()[0] - int(size), 0)
        self.layers = [torch.empty(surplus, dtype=torch.uint8, device="cuda")]
        return surplus

    def empty(self) -> None:
        self.layers, self.graph = [], None
        torch.cuda.empty_cache()

    def rate(self, both_ways: float) -> float:
        """Of a pinned copy to the GPU, alone or while as much is copied from it."""
        host = torch.empty(2, GIB, dtype=torch.uint8, pin_memory=True)
        device, outward = host.cuda(), torch.cuda.Stream()
        began = time.perf_counter()
        for _ in range(8):
            device[0].copy_(host[0], non_blocking=True)
            if both_ways:
                with torch.cuda.stream(outward):
                    host[1].copy_(device[1], non_blocking=True)
        torch.cuda.synchronize()
        return 8 * GIB / (time.perf_counter() - began)


model = Model()
for line in sys.stdin:
    order, *numbers = line.split()
    print(json.dumps(getattr(model, order)(*map(float, numbers))), flush=True)
