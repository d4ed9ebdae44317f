"""Generates a model's continuation of a prompt."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationConfig


@torch.no_grad()
def sample(model: Any, prompt: Sequence[int], stops: list[int], most: int, temperature: float = 0) -> list[int]:
    """Returns up to `most` tokens that follow `prompt`, with the stop token if it comes. At temperature 0, greedily."""
    inputs = torch.tensor([prompt], device=model.device)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    limits = {"max_new_tokens": most, "eos_token_id": stops or None, "pad_token_id": stops[0] if stops else 0}
    # `generate` takes whatever we don't set from the model's generation config, such as a repetition penalty.
    inherited, model.generation_config = model.generation_config, GenerationConfig()
    try:
        tokens = model.generate(inputs, attention_mask=torch.ones_like(inputs), use_cache=True, **sampling | limits)
    finally:
        model.generation_config = inherited
    return tokens[0, len(prompt) :].tolist()


@contextmanager
def eager_attention(model: Any) -> Iterator[None]:
    """Lets a model that trains packed be sampled: ours keeps no cache, so its own attention stands in."""
    attention = model.config._attn_implementation
    model.eval().set_attn_implementation("eager")
    try:
        yield
    finally:
        model.set_attn_implementation(attention)
