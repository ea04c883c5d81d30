# mypy: disable-error-code="import-not-found"
"""Hugging Face's generate(), greedy and with beam search, on a GPT-2 with random weights."""

from functools import partial

import torch
from _timing import DEVICE, report, require
from transformers import GPT2Config, GPT2LMHeadModel

PROMPT_TOKENS, NEW_TOKENS = 16, 32

torch.manual_seed(0)
config = GPT2Config()
with DEVICE:
    model = GPT2LMHeadModel(config).eval()
    prompt = torch.randint(config.vocab_size - 1, (1, PROMPT_TOKENS))


def generate(beams: int, replies: list[list[int]]) -> None:
    text = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        num_beams=beams,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=config.eos_token_id,
    )
    replies.append(text[0, PROMPT_TOKENS:].tolist())


for name, beams in ("greedy_token", 1), ("beam_search_token", 4):
    replies: list[list[int]] = []
    report(name, partial(generate, beams, replies), NEW_TOKENS, seconds=1.5)
    require(len(replies[0]) == NEW_TOKENS, f"the reply has {len(replies[0])} tokens")
    require(all(reply == replies[0] for reply in replies), "one prompt gave different replies")
