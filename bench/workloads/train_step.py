# mypy: disable-error-code="import-not-found"
"""An eager training step in mixed precision, fed from pinned memory, with its loss read back."""

import torch
import torch.nn.functional as F
from _timing import DEVICE, report, require
from _transformer import VOCABULARY, Transformer

BATCH, LENGTH, STEPS = 4, 128, 5
ON_GPU = DEVICE.type == "cuda"

torch.manual_seed(0)
with DEVICE:
    model = Transformer()
optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4)
batch = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), pin_memory=ON_GPU)
losses: list[float] = []


def train() -> None:
    for _ in range(STEPS):
        tokens = batch.to(DEVICE, non_blocking=True)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        losses.append(loss.item())


report("step", train, STEPS)
require(losses[-1] < losses[0] / 2, f"the loss went only from {losses[0]} to {losses[-1]}")
