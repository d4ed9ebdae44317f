"""Generates answers to prompts, for `generate`, a run's samples, evaluation and on-policy training.

Prompts are answered in batches, called groups. An answer depends only on the weights, its prompt's random key and the
prompts of its group. The groups depend only on the prompts, so it doesn't matter which worker takes a group.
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

GROUP_ROWS = {"cpu": 32, "mps": 32, "cuda": 128}  # the most prompts in a group
CACHED_NUMBERS = {"cpu": 2**28, "mps": 2**28, "cuda": 2**31}  # the most elements in a group's key-value cache
PROBABILITY_UNITS = 2**40  # for a draw, probabilities are rounded down to integers out of this many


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
        shard_group = model.placement.shard_group
        answers: dict[int, Answer] = {}
        with decoder:
            for group in plan_groups(prompts, rows, tokens)[workers.rank :: workers.size]:
                some = [prompts[index] for index in group]
                found = _sample_group(decoder, some, decoding, shard_group)
                answers.update(zip(group, found, strict=True))
            # Sharded workers gather each layer together, so a worker that is done runs dummy passes until all are.
            while shard_group.any(False):
                decoder.start([[0]], room=1)
        model.placement.release()
        return answers


def has_own_cache(model: LoadedModel, forward: Forward, longest: int) -> bool:
    """Returns whether sampling must use the model's own cache, one prompt at a time, instead of ours.

    `longest` is the most tokens that a prompt and its answer have together.
    """
    return forward.name != FAST or known_obstacle(model.module, longest) is not None


def plan_groups(prompts: Sequence[Prompt], most_rows: int, most_tokens: int) -> list[list[int]]:
    """Splits the prompts into groups to be sampled as one batch each, and returns each group's indexes into `prompts`.

    Prompts are sorted first, so that those with a common prefix land together. A group has prompts of only one pack,
    and at most `most_rows` of them. Its cache holds at most `most_tokens` tokens, unless a single prompt needs more.
    """
    groups: list[list[int]] = []
    longest = 0
    for index in sorted(range(len(prompts)), key=lambda index: (prompts[index].pack, list(prompts[index].tokens))):
        length = len(prompts[index].tokens) + prompts[index].room
        longest = max(longest, length)
        starts_pack = not groups or prompts[groups[-1][0]].pack != prompts[index].pack
        if starts_pack or len(groups[-1]) == most_rows or longest * (len(groups[-1]) + 1) > most_tokens:
            groups.append([])
            longest = length
        groups[-1].append(index)
    return groups


def _sample_group(
    decoder: Decoder,
    prompts: list[Prompt],
    decoding: Decoding,
    shard_group: Group,
) -> list[Answer]:
    """Generates an answer to each prompt of one group, a token at a time, until each stops or runs out of room.

    Before each forward pass it tells the workers of `shard_group`, which have to gather the weights with it.
    """
    answers = [Answer() for _ in prompts]
    rows = list(range(len(prompts)))  # the indexes of the unfinished prompts, in the decoder's order
    shard_group.any(True)
    logits = decoder.start([prompt.tokens for prompt in prompts], max(prompt.room for prompt in prompts))
    while True:
        logits = logits[:, : decoding.vocabulary]
        if decoding.temperature:
            position = np.array([len(answers[rows[0]].tokens)], np.uint64)
            bits = np.concatenate([mix(position, prompts[row].key) for row in rows])
            _draw(logits / decoding.temperature, bits, [answers[row] for row in rows])
        else:
            # On a CPU, NumPy's argmax is vectorised and so faster than torch's.
            likeliest = (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()
            for row, token in zip(rows, likeliest, strict=True):
                answers[row].tokens.append(token)
        for slot in reversed(range(len(rows))):
            tokens = answers[rows[slot]].tokens
            if tokens[-1] in decoding.stops or len(tokens) >= prompts[rows[slot]].room:
                decoder.drop(slot)
                rows[slot] = rows[-1]
                rows.pop()
        if not rows:
            return answers
        shard_group.any(True)
        logits = decoder.advance([answers[row].tokens[-1] for row in rows])


def _draw(logits: Tensor, bits: np.ndarray, answers: list[Answer]) -> None:
    """Draws a token from the softmax of each row of logits[B, V], and appends it to the row's answer, with statistics.

    bits[B] has 64 random bits for each row. The cumulative probabilities are integers, so no order of summation can
    change a draw. `logits` is overwritten.
    """
    probs = logits.softmax(-1)
    totals = (probs.nan_to_num() * PROBABILITY_UNITS).long().cumsum(-1)
    points = ((bits >> np.uint64(11)) / 2**53 * totals[:, -1].cpu().numpy()).astype(np.int64)
    tokens = torch.searchsorted(totals, to_device(points, totals.device)[:, None], right=True)
    tokens.clamp_(max=logits.shape[-1] - 1)  # a row of NaN has no mass
    logprobs = probs.gather(1, tokens)[:, 0].log()
    above = logits.sub_(logits.gather(1, tokens))  # how far each logit is above the drawn token's
    is_likeliest = above.amax(-1) == 0
    entropies = -logprobs - above.mul_(probs).nansum(-1)
    drawn = zip(tokens[:, 0].tolist(), logprobs.tolist(), entropies.tolist(), is_likeliest.tolist(), strict=True)
    for answer, (token, logprob, entropy, was_likeliest) in zip(answers, drawn, strict=True):
        answer.tokens.append(token)
        answer.logprobs.append(logprob)
        answer.entropies.append(entropy)
        answer.is_likeliest.append(was_likeliest)


def cached_per_token(module: Any) -> int:
    """Returns about how many elements one token takes in the key-value cache, over all layers."""
    config = module.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    layers = getattr(config, "num_hidden_layers", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * layers * key_heads * head_width(module)
