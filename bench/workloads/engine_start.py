# mypy: disable-error-code="import-not-found"
"""An inference engine's start: its weights, its warm-up, and a graph for each batch size."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from _timing import require
from _transformer import VOCABULARY, Transformer

BATCH_SIZES = range(32, 0, -1)  # the largest first, so that the others fit in its memory


@contextmanager
def phase(name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    torch.cuda.synchronize()
    print(f"metric {name} {time.perf_counter() - began:.4f} s", flush=True)


torch.manual_seed(0)
torch.set_grad_enabled(False)
model = Transformer().eval()
with phase("first_tensor"):
    tokens = torch.randint(VOCABULARY, (BATCH_SIZES[0], 1), device="cuda")
with phase("load_weights"):
    model.cuda()
stream = torch.cuda.Stream()
with phase("warm_up"), torch.cuda.stream(stream):
    eager = [model(tokens[:size]).argmax(-1) for size in BATCH_SIZES]
graphs, outputs, pool = [], [], torch.cuda.graph_pool_handle()
with phase("capture_graphs"), torch.cuda.stream(stream):
    for size in BATCH_SIZES:
        graphs.append(graph := torch.cuda.CUDAGraph())
        graph.capture_begin(pool)
        outputs.append(model(tokens[:size]).argmax(-1))
        graph.capture_end()
for graph, output, expected in zip(graphs, outputs, eager, strict=True):
    graph.replay()
    require(torch.equal(output, expected), "a graph chose other tokens than the model")
