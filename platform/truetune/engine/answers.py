"""A model's own continuation of a prompt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch


@torch.no_grad()
def answer(model: Any, prompt: Sequence[int], stops: list[int], most: int, temperature: float = 0) -> list[int]:
    """The likeliest tokens, unless there is a temperature, up to and with a stop."""
    inputs = torch.tensor([prompt], device=model.device)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    limits = {"max_new_tokens": most, "eos_token_id": stops or None, "pad_token_id": stops[0] if stops else 0}
    tokens = model.generate(inputs, attention_mask=torch.ones_like(inputs), use_cache=True, **sampling | limits)
    return tokens[0, len(prompt) :].tolist()


@contextmanager
def answering(model: Any) -> Iterator[None]:
    """In the middle of training. The packed attention keeps no cache, so the model's own takes its place."""
    attention = model.config._attn_implementation
    model.eval().set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(attention)
