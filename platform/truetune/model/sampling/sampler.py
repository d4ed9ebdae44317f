"""Generates answers to prompts, for `generate`, a run's samples, evaluation and on-policy training.

An answer is a function of the weights, its key and its group. Groups follow from the prompts alone, so it doesn't
matter which worker takes one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.randomness import mix
from truetune.distributed.group import ALONE, Group
from truetune.kernels.transfer import to_device
from truetune.model.forward.contract import Forward
from truetune.model.forward.obstacles import FAST, known_obstacle
from truetune.model.forward.packed import PackedForward
from truetune.model.sampling.contract import Answer, Decoding, Prompt
from truetune.model.sampling.decoders import CachedDecoder, Decoder, OwnCacheDecoder
from truetune.model.weights.architecture import head_width
from truetune.model.weights.loading import LoadedModel

GROUP_ROWS = {"cpu": 32, "mps": 32, "cuda": 128}
CACHED_NUMBERS = {"cpu": 2**28, "mps": 2**28, "cuda": 2**31}  # the most in a group's keys and values
PROBABILITY_UNITS = 2**40


@dataclass(frozen=True)
class ModelSampler:
    """A `Sampler` that runs a model in this process."""

    model: LoadedModel
    forward: Forward

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Prompt], decoding: Decoding, workers: Group = ALONE) -> dict[int, Answer]:
        model, forward = self.model, self.forward
        model.module.eval()
        longest = decoding.longest or max(len(prompt.tokens) + prompt.room for prompt in prompts)
        decoder: Decoder
        if isinstance(forward, PackedForward) and not has_own_cache(model, forward, longest):
            decoder, rows = CachedDecoder(forward), GROUP_ROWS[forward.device.torch_device.type]
        else:
            decoder, rows = OwnCacheDecoder(model.module, forward.device), 1
        tokens = CACHED_NUMBERS[forward.device.torch_device.type] // cached_per_token(model.module)
        together, answers = model.placement.shard_group, dict[int, Answer]()
        with decoder:
            for group in plan_groups(prompts, rows, tokens)[workers.rank :: workers.size]:
                some = [prompts[index] for index in group]
                found = _sample_group(decoder, some, decoding, together)
                answers.update(zip(group, found, strict=True))
            while together.any(False):  # sharded workers gather each layer together, so one that is done runs a dummy
                decoder.start([[0]], room=1)
        model.placement.release()
        return answers


def has_own_cache(model: LoadedModel, forward: Forward, longest: int) -> bool:
    """Returns whether answers that end within `longest` tokens need the model's own cache, and so go one at a time."""
    return forward.name != FAST or known_obstacle(model.module, longest) is not None


def plan_groups(prompts: Sequence[Prompt], most_rows: int, most_tokens: int) -> list[list[int]]:
    """Cuts the prompts' indexes into groups that are answered side by side. Prompts that open alike go together."""
    groups: list[list[int]] = []
    longest = 0
    for index in sorted(range(len(prompts)), key=lambda index: (prompts[index].pack, list(prompts[index].tokens))):
        longest = max(longest, length := len(prompts[index].tokens) + prompts[index].room)
        is_first = not groups or prompts[groups[-1][0]].pack != prompts[index].pack
        if is_first or len(groups[-1]) == most_rows or longest * (len(groups[-1]) + 1) > most_tokens:
            groups.append([])
            longest = length
        groups[-1].append(index)
    return groups


def _sample_group(
    decoder: Decoder,
    prompts: list[Prompt],
    decoding: Decoding,
    together: Group,
) -> list[Answer]:
    answers = [Answer() for _ in prompts]
    rows = list(range(len(prompts)))  # those that are still being answered, in the decoder's order
    together.any(True)
    logits = decoder.start([prompt.tokens for prompt in prompts], max(prompt.room for prompt in prompts))
    while True:
        logits = logits[:, : decoding.vocabulary]
        if decoding.temperature:
            position = np.array([len(answers[rows[0]].tokens)], np.uint64)
            bits = np.concatenate([mix(position, prompts[row].key) for row in rows])
            _draw(logits / decoding.temperature, bits, [answers[row] for row in rows])
        else:  # NumPy's argmax is vectorised, where torch's isn't
            for row, token in zip(rows, (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist(), strict=True):
                answers[row].tokens.append(token)
        for slot in reversed(range(len(rows))):
            tokens = answers[rows[slot]].tokens
            if tokens[-1] in decoding.stops or len(tokens) >= prompts[rows[slot]].room:
                decoder.drop(slot)
                rows[slot] = rows[-1]
                rows.pop()
        if not rows:
            return answers
        together.any(True)
        logits = decoder.advance([answers[row].tokens[-1] for row in rows])


def _draw(logits: Tensor, bits: np.ndarray, answers: list[Answer]) -> None:
    """Adds to each answer a token from its row's softmax, given 64 random bits. The sums are integers, so exact."""
    probs = logits.softmax(-1)
    totals = (probs.nan_to_num() * PROBABILITY_UNITS).long().cumsum(-1)
    points = ((bits >> np.uint64(11)) / 2**53 * totals[:, -1].cpu().numpy()).astype(np.int64)
    tokens = torch.searchsorted(totals, to_device(points, totals.device)[:, None], right=True)
    tokens.clamp_(max=logits.shape[-1] - 1)  # a row of NaN has no mass
    logprobs, above = probs.gather(1, tokens)[:, 0].log(), logits.sub_(logits.gather(1, tokens))
    is_likeliest = above.amax(-1) == 0
    entropies = -logprobs - above.mul_(probs).nansum(-1)
    columns = (each.tolist() for each in (tokens[:, 0], logprobs, entropies, is_likeliest))
    for answer, *values in zip(answers, *columns, strict=True):
        for held, value in zip(vars(answer).values(), values, strict=True):
            held.append(value)


def cached_per_token(module: Any) -> int:
    """Returns about how many numbers a token's keys and values are."""
    config = module.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    layers, key_heads = getattr(config, "num_hidden_layers", None), getattr(config, "num_key_value_heads", None)
    return 2 * (layers or 1) * (key_heads or heads) * head_width(module)
