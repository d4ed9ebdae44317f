"""What the objectives that train on the model's own answers share: sampling, scoring and measuring the answers.

An answer's random draws depend only on the seed, the step, its pack and its row. Answers are batched only with others
of the same pack. So a pack's answers are the same on any worker.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from truetune.data.examples import Example, Pack, Step
from truetune.data.randomness import key
from truetune.distributed.group import Group
from truetune.errors import BadNumbers, TruetuneError, quote
from truetune.kernels.transfer import to_device
from truetune.losses.objective import Objective
from truetune.model.sampling.contract import Answer, Decoding, Prompt

SHOWN_ANSWERS = 8  # each step logs at most this many answers, all to one prompt
SHOWN_CHARACTERS = 2000  # a longer text is logged without its middle
Measured = dict[str, tuple[float, int]]  # each metric's total and count


def answered(prompt: Example, answer: Answer, weight: float = 1.0) -> Example:
    """Returns a training example: the prompt followed by an answer, whose sampled tokens are supervised.

    Its `loss_inputs` are `sampled_logprobs`, the sampler's log-probability of each of those tokens, and `weight`, by
    which the loss multiplies them.
    """
    tokens = np.append(prompt.tokens[:-1], answer.tokens)  # the prompt's last token is a placeholder for the answer
    supervised = np.append(np.zeros(len(prompt.tokens) - 1, bool), answer.is_sampled)
    inputs = {"sampled_logprobs": answer.logprobs, "weight": weight}
    return Example(prompt.id, tokens, supervised, loss_inputs=inputs, images=prompt.images)


@dataclass(frozen=True)
class Rollout:
    """One prompt's sampled answers, as examples to train on, metrics and rows for MLflow."""

    examples: Sequence[Example]  # what the trainer runs forward and backward
    measured: Measured
    shown: list[dict[str, Any]]  # a table row for each answer


# Makes a rollout from a prompt, its sampled answers and their scores.
Learn = Callable[[Example, list[Answer], list[dict[str, Any]]], Rollout]


@dataclass(frozen=True)
class _RolloutSummary:
    """What a worker tells the other workers about one of its rollouts."""

    trained_tokens: int
    measured: Measured
    shown: list[dict[str, Any]]


class OnPolicy(Objective):
    """The base of objectives that train on the model's own answers.

    A planned step holds only prompts. A subclass's `rollout` calls `sample_step` to replace them with answers.
    """

    filler = (Objective.filler[0].with_inputs(sampled_logprobs=[0.0], weight=0.0),)

    def sample_step(self, step: Step, is_training: bool, count: int, temperature: float, learn: Learn) -> Step:
        """Samples `count` answers to each prompt, and returns the step with the examples that `learn` makes of them."""
        assert self.sampling
        task = self.sampling.task.for_training() if is_training else self.sampling.task
        decoding = Decoding(task.stops, temperature, task.vocabulary, self.sampling.longest, reply=task.reply)
        sampler = (is_training and self.sampling.server) or self.sampling.sampler
        sampled = sampler(self._requests(step, is_training, count), decoding)
        prompts = [prompt for pack in step.packs for prompt in pack.examples]
        pack_indices = [pack.index for pack in step.packs for _ in pack.examples]
        groups = [[sampled[number * count + n] for n in range(count)] for number in range(len(prompts))]
        rollouts: dict[int, list[Rollout]] = {}  # by pack
        failure = None
        try:
            for prompt, answers in zip(prompts, groups, strict=True):
                _refuse_failed(prompt, answers)
            scored = task.scored_examples(prompts, groups)
            for index, prompt, answers, rows in zip(pack_indices, prompts, groups, scored, strict=True):
                rollouts.setdefault(index, []).append(self._measured(prompt, answers, learn(prompt, answers, rows)))
        except TruetuneError as error:  # not raised yet, or the other workers would wait for this one
            failure = error
        summaries = _gather_summaries(step, rollouts, failure, self.model.placement.group)
        return _with_rollouts(step, rollouts, summaries)

    def _requests(self, step: Step, is_training: bool, count: int) -> list[Prompt]:
        """Returns `count` requests to the sampler for each of this worker's prompts, each with its own random key."""
        assert self.sampling
        when = step.number if is_training else "validation"
        requests = []
        drawn = Counter[tuple[int, str]]()  # a mixture may put a row in a pack twice, and the copies need other keys
        for pack in step.packs:
            for prompt in pack.examples:
                tokens = prompt.tokens[:-1].tolist()
                about = self.sampling.task.question_of(prompt)
                first = drawn[pack.index, prompt.id]
                drawn[pack.index, prompt.id] += count
                for draw in range(first, first + count):
                    random_key = key("sample", self.sampling.seed, when, pack.index, prompt.id, draw)
                    requests.append(
                        Prompt(tokens, self.sampling.task.room(tokens), random_key, pack.index, prompt.images, about)
                    )
        return requests

    def _measured(self, prompt: Example, answers: list[Answer], rollout: Rollout) -> Rollout:
        """Returns the rollout with the metrics that all on-policy objectives report, and with its rows shortened."""
        assert self.sampling
        task = self.sampling.task
        measured = {
            "ce_loss": total(-value for each in answers for value in each.logprobs),
            "accuracy": total(value for each in answers for value in each.is_likeliest),
            "entropy": total(value for each in answers for value in each.entropies),
            "answer_length": total(len(each.logprobs) for each in answers),
            "cut_off": total(not task.has_stopped(each) for each in answers),
            "tokens": total([len(prompt.tokens) - 1, *(len(each.tokens) for each in answers)]),
        }
        if task.has_episodes:
            figures = [each.episode.figures for each in answers]
            measured |= {name: total(each[name] for each in figures) for name in figures[0]}
        shown = [{name: _short(value) for name, value in row.items()} for row in rollout.shown[:SHOWN_ANSWERS]]
        return Rollout(rollout.examples, rollout.measured | measured, shown)


def _refuse_failed(prompt: Example, answers: list[Answer]) -> None:
    if failure := next(filter(None, (each.episode.failure for each in answers)), None):
        raise failure
    if not math.isfinite(sum(sum(each.logprobs) for each in answers)):
        raise BadNumbers(
            f"The model's probabilities are NaN in an answer to the row {quote(prompt.id)}. Check the base model, "
            "or start again with a lower train.learning_rate and another output."
        )


def total(values: Iterable[float]) -> tuple[float, int]:
    """Returns the values' sum and their count. The sum is rounded only once, so their order can't change it."""
    listed = list(values)
    return math.fsum(listed), len(listed)


def _short(value: object) -> object:
    """Returns a long text without its middle, and any other value as it is."""
    if not isinstance(value, str) or len(value) <= SHOWN_CHARACTERS:
        return value
    half = SHOWN_CHARACTERS // 2
    return f"{value[:half]} […] {value[-half:]}"


def _gather_summaries(
    step: Step, rollouts: dict[int, list[Rollout]], failure: TruetuneError | None, group: Group
) -> list[_RolloutSummary]:
    """Returns a summary of every worker's rollouts, in the order of their packs. Every worker calls it.

    If any worker has a `failure`, all of them raise the one that belongs to the earliest pack.
    """
    own: list[tuple[int, _RolloutSummary | TruetuneError]] = []
    if failure:
        own.append((step.packs[0].index, failure))
    else:
        for index, of_pack in rollouts.items():
            for position, rollout in enumerate(of_pack):
                trained_tokens = sum(len(example.targets) for example in rollout.examples)
                shown = rollout.shown if position == 0 else []  # only the step's first prompt is logged
                own.append((index, _RolloutSummary(trained_tokens, rollout.measured, shown)))
    summaries = []
    for _, outcome in sorted(group.gather(own), key=lambda pair: pair[0]):  # a stable sort keeps each pack's order
        if isinstance(outcome, TruetuneError):
            raise outcome
        summaries.append(outcome)
    return summaries


def _with_rollouts(step: Step, rollouts: dict[int, list[Rollout]], summaries: list[_RolloutSummary]) -> Step:
    """Returns the step with this worker's rollouts as its packs, and the counts and metrics of all `summaries`."""
    measured = {}
    for name in summaries[0].measured:
        totals, counts = zip(*(summary.measured[name] for summary in summaries), strict=True)
        measured[name] = math.fsum(totals), sum(counts)
    tokens, _ = measured.pop("tokens")
    counted, _ = measured.pop("counted_tokens", (0, 0))
    packs = [
        Pack(index, [example for rollout in of_pack for example in rollout.examples])
        for index, of_pack in rollouts.items()
    ]
    losses = {}
    for pack in step.packs:
        for prompt, rollout in zip(pack.examples, rollouts[pack.index], strict=True):
            loss, count = rollout.measured.get("loss", (0.0, 0))
            if count:
                losses[prompt.id] = loss, count
    return replace(
        step,
        packs=[pack for pack in packs if pack.examples],
        tokens=int(tokens),
        counted=int(counted),
        supervised=sum(summary.trained_tokens for summary in summaries),
        measured=measured,
        shown=summaries[0].shown,
        losses=losses,
    )


def logprob_gaps(losses: Tensor, examples: Sequence[Example]) -> Tensor:
    """Returns, for each token, the absolute difference between the trainer's and the sampler's log-probability.

    `losses` is the trainer's cross-entropy at each token, which is minus its log-probability.
    """
    sampled = np.concatenate([each.loss_inputs["sampled_logprobs"] for each in examples], dtype=np.float32)
    return (losses + to_device(sampled, losses.device)).abs()
