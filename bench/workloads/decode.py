# mypy: disable-error-code="import-not-found"
"""Eager decoding with a key-value cache. Each token is read back, as a chat server would."""

import torch
from _timing import DEVICE, report, require
from _transformer import LAYERS, VOCABULARY, Transformer

PROMPT_TOKENS, NEW_TOKENS = 16, 96

torch.manual_seed(0)
torch.set_grad_enabled(False)
with DEVICE:
    model = Transformer().eval()
    prompt = torch.randint(VOCABULARY, (1, PROMPT_TOKENS))
replies: list[list[int]] = []


def decode() -> None:
    cache: list[list[torch.Tensor]] = [[] for _ in range(LAYERS)]
    tokens, reply = prompt, []
    for _ in range(NEW_TOKENS):
        tokens = model(tokens, cache)[:, -1:].argmax(-1)
        reply.append(int(tokens.item()))
    replies.append(reply)


report("token", decode, NEW_TOKENS)
require(all(reply == replies[0] for reply in replies), "one prompt gave different replies")

# One pass over the whole text, with no cache, must score each chosen token highest, or nearly.
reply = torch.tensor([replies[0]], device=DEVICE)
scores = model(torch.cat([prompt, reply[:, :-1]], 1))[:, PROMPT_TOKENS - 1 :]
shortfall = scores.amax(-1) - scores.gather(-1, reply[..., None])[..., 0]
require(shortfall.max() < 1e-2, "the reply is not the greedy one")
