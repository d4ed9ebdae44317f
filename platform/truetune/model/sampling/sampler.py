"""Generates answers to prompts, for `generate`, a run's samples, evaluation and on-policy training.

Prompts are answered in groups. A group is decoded as one batch, and its prompts that don't fit wait for the rows of
those that finish. An answer depends only on the weights and on its group's prompts and random keys. The groups depend
only on the prompts, so it doesn't matter which worker takes a group.
"""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import with_image_ids
from truetune.data.randomness import mix
from truetune.distributed.group import ALONE, Group
from truetune.kernels.transfer import to_device
from truetune.model.forward.contract import Forward
from truetune.model.forward.obstacles import FAST, known_obstacle
from truetune.model.forward.packed import PackedForward
from truetune.model.sampling.contract import Answer, Decoding, Prompt, Reply
from truetune.model.sampling.decoders import CachedDecoder, Decoder, HeadDecoder, OwnCacheDecoder
from truetune.model.sampling.graphs import DecodingStep, Graphs
from truetune.model.weights.architecture import head_width
from truetune.model.weights.loading import LoadedModel
from truetune.model.weights.score_head import has_head

GROUP_ROWS = {"cpu": 32, "mps": 32, "cuda": 128}  # the most rows that are decoded side by side
PROMPTS_PER_ROW = 4  # a group has at most this many prompts for each of its rows
WORKERS_TO_FILL = 4  # groups grow beyond their rows only once this many workers would each get a group
ADMISSION_SHARE = 1 / 8  # of the rows must be free to admit prompts, since a pass over few tokens is inefficient
CACHE_GIB = {"cpu": 1, "mps": 1, "cuda": 8}  # the default limit on a group's key-value cache
GATHERED_SHARE = 0.7  # of the free memory, which a sharded model may fill so as not to be gathered for each token
PROBABILITY_UNITS = 2**40  # for a draw, probabilities are rounded down to integers out of this many


@dataclass(frozen=True)
class ModelSampler:
    """A `Sampler` that runs a model in this process."""

    model: LoadedModel
    forward: Forward
    workers_to_fill: int = WORKERS_TO_FILL  # 1 where the caller has already cut its prompts by `group_size`
    cache_gib: float | None = None  # in place of CACHE_GIB
    graphs: Graphs = field(default_factory=lambda: Graphs(warnings.warn))

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Prompt], decoding: Decoding, workers: Group = ALONE) -> dict[int, Answer]:
        model, forward = self.model, self.forward
        model.module.eval()
        longest = decoding.longest or max(len(prompt.tokens) + prompt.room for prompt in prompts)
        device, placement = forward.device, model.placement
        kind = device.torch_device.type
        decoder: Decoder
        if has_head(model.module):
            decoder, rows = HeadDecoder(forward), GROUP_ROWS[kind] if forward.name == FAST else 1
        elif isinstance(forward, PackedForward) and not has_own_cache(model, forward, longest):
            fastest = self._fastest if kind == "cuda" else None
            decoder, rows = CachedDecoder(forward, fastest), GROUP_ROWS[kind]
        else:
            decoder, rows = OwnCacheDecoder(model.module, device, model.sight), 1
        cache_bytes = int((self.cache_gib or CACHE_GIB[kind]) * 2**30)
        tokens = cache_bytes // (cached_per_token(model.module) * device.dtype.itemsize)
        shard_group = placement.shard_group
        answers: dict[int, Answer] = {}
        with decoder, placement.gathered(device.dtype, GATHERED_SHARE * (device.free_bytes() - cache_bytes)):
            for group in plan_groups(prompts, rows, tokens, self.workers_to_fill)[workers.rank :: workers.size]:
                some = [prompts[index] for index in group]
                found = _sample_group(decoder, some, _rows_that_fit(some, rows, tokens), decoding, shard_group)
                answers.update(zip(group, found, strict=True))
            # Sharded workers gather each layer together, so a worker that is done runs dummy passes until all are.
            while shard_group.any(False):
                decoder.start([Prompt([0], 1)], room=1)
        placement.release()
        return answers

    def _fastest(self, step: DecodingStep) -> DecodingStep:
        """Returns a GPU's decoding step as a graph. FSDP2's own streams keep a sharded model's out of one."""
        return step if self.model.placement.is_sharded else self.graphs.fastest(step)


def has_own_cache(model: LoadedModel, forward: Forward, longest: int) -> bool:
    """Returns whether sampling must use the model's own cache, one prompt at a time, instead of ours.

    `longest` is the most tokens that a prompt and its answer have together.
    """
    return forward.name != FAST or known_obstacle(model.module, longest) is not None


def group_size(prompts: int, rows: int, workers_to_fill: int = WORKERS_TO_FILL) -> int:
    """Returns how many of so many prompts make one group, for a decoder with so many rows.

    A larger group keeps its rows full for longer, but leaves fewer groups to share among workers. So the prompts are
    cut evenly into a multiple of `workers_to_fill` groups, unless those would leave rows empty. With 32 rows, 64
    prompts make groups of 32, 200 make groups of 50, and 1,000 make groups of 125.
    """
    if rows == 1:  # a single row is never idle
        return 1
    groups_per_worker = max(1, math.ceil(prompts / (workers_to_fill * rows * PROMPTS_PER_ROW)))
    return max(rows, math.ceil(prompts / (workers_to_fill * groups_per_worker)))


def plan_groups(
    prompts: Sequence[Prompt], most_rows: int, most_tokens: int, workers_to_fill: int = WORKERS_TO_FILL
) -> list[list[int]]:
    """Splits the prompts into groups, and returns each group's indexes into `prompts`.

    Prompts are sorted first, so that those with a common prefix land together. A group has prompts of only one pack,
    and at most the `group_size` of that pack. Long prompts make it smaller, since its cache holds `most_tokens` tokens.
    """
    pack_sizes = Counter(prompt.pack for prompt in prompts)
    groups: list[list[int]] = []
    longest = 0
    seeing = {prompt.pack for prompt in prompts if prompt.images}
    contents = [(prompt.pack, with_image_ids(prompt.tokens, prompt.images).tolist()) for prompt in prompts]
    for index in sorted(range(len(prompts)), key=contents.__getitem__):
        prompt = prompts[index]
        size = group_size(pack_sizes[prompt.pack], most_rows, workers_to_fill)
        size = min(size, most_rows) if prompt.pack in seeing else size  # a decoder admits no image later
        # Where prompts wait, only some of a group's tokens are in the cache at a time.
        group_tokens = most_tokens * PROMPTS_PER_ROW if size > most_rows else most_tokens
        length = len(prompt.tokens) + prompt.room
        longest = max(longest, length)
        starts_pack = not groups or prompts[groups[-1][0]].pack != prompt.pack
        if starts_pack or len(groups[-1]) == size or longest * (len(groups[-1]) + 1) > group_tokens:
            groups.append([])
            longest = length
        groups[-1].append(index)
    return groups


def _rows_that_fit(prompts: list[Prompt], most_rows: int, most_tokens: int) -> int:
    """Returns how many of a group's prompts to decode side by side in a cache of `most_tokens` tokens: at least 1."""
    longest = max(len(prompt.tokens) + prompt.room for prompt in prompts)
    return max(1, min(most_rows, most_tokens // longest))


def _sample_group(
    decoder: Decoder,
    prompts: list[Prompt],
    most_rows: int,
    decoding: Decoding,
    shard_group: Group,
) -> list[Answer]:
    """Generates an answer to each prompt of one group, a token at a time, until each stops or runs out of room.

    The first `most_rows` prompts start together, and the others are admitted in order as rows finish. Before each
    forward pass it tells the workers of `shard_group`, which have to gather the weights with it. Episodes get their
    replies together, once each has ended its turn, so no tool's speed can change which rows share a batch.
    """
    answers = [Answer() for _ in prompts]
    indexes = list(range(len(prompts)))
    rows = indexes[:most_rows]  # the prompts in progress, in the decoder's order
    waiting = indexes[most_rows:]
    paused: dict[int, Any] = {}  # the cached past of each episode whose turn has ended, until all have
    resuming: dict[int, Any] = {}  # and of each that has had its reply, and waits for a row
    least_admitted = math.ceil(most_rows * ADMISSION_SHARE)

    def prompts_of(some: list[int]) -> list[Prompt]:
        return [prompts[index] for index in some]

    matchers = [decoding.constraint.begin() for _ in prompts] if decoding.constraint else []

    def extend(some: list[int], logits: Tensor) -> None:
        if isinstance(decoder, HeadDecoder):
            for index, outputs in zip(some, logits.tolist(), strict=True):
                answers[index].outputs.extend(outputs)
        if matchers:
            allowed = np.stack([matchers[index].allowed(answers[index].tokens) for index in some])
            logits = logits[:, : allowed.shape[1]].masked_fill(~to_device(allowed, logits.device), -torch.inf)
        _append_tokens(logits, prompts_of(some), [answers[index] for index in some], decoding)

    shard_group.any(True)
    extend(rows, decoder.start(prompts_of(rows), max(prompt.room for prompt in prompts), prompts_of(waiting)))
    while True:
        for slot in reversed(range(len(rows))):
            tokens = answers[rows[slot]].tokens
            is_enough = decoding.watch and decoding.watch(answers[rows[slot]])
            if tokens[-1] in decoding.stops or len(tokens) >= prompts[rows[slot]].room or is_enough:
                if decoding.reply and tokens[-1] in decoding.stops:
                    paused[rows[slot]] = decoder.past_of(slot)
                decoder.drop(slot)
                rows[slot] = rows[-1]
                rows.pop()
        if not rows and not waiting and decoding.reply:
            waiting = _with_replies(sorted(paused), prompts, answers, decoding.reply)
            resuming, paused = {index: paused[index] for index in waiting}, {}
        if not rows and not waiting:
            return answers
        shard_group.any(True)
        free = most_rows - len(rows)
        if waiting and free >= min(least_admitted, len(waiting)):
            admitted = waiting[:free]
            waiting = waiting[free:]
            rows += admitted
            if admitted[0] in resuming:  # each is fed its last turn's stop token, and then the reply
                unread = [answers[x].tokens[answers[x].episode.read[-1][0] - 1 :] for x in admitted]
                extend(admitted, decoder.resume([resuming.pop(index) for index in admitted], unread))
            else:
                extend(admitted, decoder.admit(prompts_of(admitted)))
        else:
            extend(rows, decoder.advance([answers[row].tokens[-1] for row in rows]))


def _with_replies(ended: list[int], prompts: list[Prompt], answers: list[Answer], reply: Reply) -> list[int]:
    """Appends its reply to each of the answers that have `ended` a turn. Returns those that go on."""
    going_on = []
    for index, tokens in zip(ended, reply([(prompts[x], answers[x]) for x in ended]), strict=True):
        if tokens is not None:
            answers[index].read(tokens)
            going_on.append(index)
    return going_on


def _append_tokens(logits: Tensor, prompts: list[Prompt], answers: list[Answer], decoding: Decoding) -> None:
    """Appends a token to each of B answers: the likeliest of its row of logits[B, V], or a draw from that row.

    A draw's random bits follow from its prompt's key and its position in its own answer. `logits` is overwritten.
    """
    logits = logits[:, : decoding.vocabulary]
    if decoding.temperature:
        positions = np.array([[len(answer.tokens)] for answer in answers], np.uint64)
        bits = np.concatenate([mix(position, prompt.key) for position, prompt in zip(positions, prompts, strict=True)])
        logits.div_(decoding.temperature)
        if decoding.top_p < 1:
            ordered = logits.sort(-1, descending=True).values
            last = (ordered.softmax(-1).cumsum(-1) < decoding.top_p).sum(-1, keepdim=True)
            logits.masked_fill_(logits < ordered.gather(1, last.clamp_(max=logits.shape[-1] - 1)), -torch.inf)
        _draw(logits, bits, answers)
    else:
        # On a CPU, NumPy's argmax is vectorised and so faster than torch's.
        likeliest = (logits.numpy() if logits.is_cpu else logits).argmax(-1).tolist()
        for answer, token in zip(answers, likeliest, strict=True):
            answer.tokens.append(token)


def _draw(logits: Tensor, bits: np.ndarray, answers: list[Answer]) -> None:
    """Draws a token from the softmax of each row of logits[B, V], and appends it to the row's answer, with statistics.

    bits[B] has 64 random bits for each row. The cumulative probabilities are integers, so no order of summation can
    change a draw. `logits` is overwritten.
    """
    probs = logits.softmax(-1)
    totals = probs.nan_to_num().mul_(PROBABILITY_UNITS).long().cumsum_(-1)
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
