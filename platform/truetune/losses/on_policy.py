"""What the objectives that train on the model's own answers share: sampling those, scoring and measuring them.

An answer's random draws follow from the seed, the step, its pack and its row, and only answers of one pack are sampled
side by side. So a pack's answers are the same on any worker.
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

SHOWN_ANSWERS, SHOWN_CHARACTERS = 8, 2000  # of one prompt in each step
Measured = dict[str, tuple[float, int]]  # each metric's total and count


def answered(prompt: Example, answer: Answer, weight: float = 1.0) -> Example:
    """Returns the prompt followed by a sampled answer, whose tokens are the supervised ones.

    Its `loss_inputs` are the `sampled_logprobs` of those tokens, and the `weight` of their sum in the loss.
    """
    tokens = np.append(prompt.tokens[:-1], answer.tokens)  # a prompt's last token only holds the answer's place
    supervised = np.arange(len(tokens)) >= len(prompt.tokens) - 1
    return Example(prompt.id, tokens, supervised, loss_inputs={"sampled_logprobs": answer.logprobs, "weight": weight})


@dataclass(frozen=True)
class Rollout:
    """One prompt's sampled answers, as examples to train on, metrics and rows for MLflow."""

    examples: Sequence[Example]  # those that the model is to run on
    measured: Measured
    shown: list[dict[str, Any]]


Learn = Callable[[Example, list[Answer], list[dict[str, Any]]], Rollout]  # of a prompt, its answers and their scores


class OnPolicy(Objective):
    """An objective whose examples are prompts until `rollout`."""

    filler = (Objective.filler[0].with_inputs(sampled_logprobs=[0.0], weight=0.0),)

    def sample_step(self, step: Step, is_training: bool, count: int, temperature: float, learn: Learn) -> Step:
        """Samples `count` answers to each prompt, and returns the step with the examples that `learn` makes of them."""
        assert self.sampling
        task, when = self.sampling.task, step.number if is_training else "validation"
        prompts, seen = [], Counter[tuple[int, str]]()  # a mixture may repeat a row
        for pack in step.packs:
            for each in pack.examples:
                tokens, first = each.tokens[:-1].tolist(), seen[pack.index, each.id]
                seen[pack.index, each.id] += count
                keys = (key("sample", self.sampling.seed, when, pack.index, each.id, first + n) for n in range(count))
                prompts += [Prompt(tokens, task.room(tokens), own, pack.index) for own in keys]
        found = self.sampling.sampler(
            prompts, Decoding(task.stops, temperature, task.vocabulary, self.sampling.longest)
        )
        examples = [(pack.index, each) for pack in step.packs for each in pack.examples]
        answers = [[found[number * count + n] for n in range(count)] for number in range(len(examples))]
        outcomes: dict[int, list[Rollout | TruetuneError]] = {}
        try:
            for (_, prompt), some in zip(examples, answers, strict=True):
                _refuse_nan(prompt, some)
            scored = task.scored_examples(
                [each for _, each in examples], [[x.tokens for x in some] for some in answers]
            )
            for (index, prompt), some, rows in zip(examples, answers, scored, strict=True):
                outcomes.setdefault(index, []).append(self._measured(prompt, some, learn(prompt, some, rows)))
        except TruetuneError as error:  # as data, so that all workers can raise it together
            outcomes = {step.packs[0].index: [error]}
        return _joined(step, outcomes, self.model.placement.group)

    def _measured(self, prompt: Example, answers: list[Answer], rollout: Rollout) -> Rollout:
        """Returns the rollout with the metrics that any objective has of its answers."""
        assert self.sampling
        task = self.sampling.task
        measured = {
            "ce_loss": total(-value for each in answers for value in each.logprobs),
            "accuracy": total(value for each in answers for value in each.is_likeliest),
            "entropy": total(value for each in answers for value in each.entropies),
            "answer_length": total(len(each.tokens) for each in answers),
            "cut_off": total(each.tokens[-1] not in task.stops for each in answers),
            "prompt_length": total([len(prompt.tokens) - 1]),
        }
        shown = [{name: _short(value) for name, value in row.items()} for row in rollout.shown[:SHOWN_ANSWERS]]
        return Rollout(rollout.examples, rollout.measured | measured, shown)


def _refuse_nan(prompt: Example, answers: list[Answer]) -> None:
    if not math.isfinite(sum(sum(each.logprobs) for each in answers)):
        raise BadNumbers(
            f"The model's probabilities are NaN in an answer to the row {quote(prompt.id)}. Check the base model, "
            "or start again with a lower train.learning_rate and another output."
        )


def total(values: Iterable[float]) -> tuple[float, int]:
    """Returns the sum, which is rounded once and so can't show the order of its terms, and the count."""
    listed = list(values)
    return math.fsum(listed), len(listed)


def _short(value: object) -> object:
    is_long = isinstance(value, str) and len(value) > SHOWN_CHARACTERS
    return f"{str(value)[: SHOWN_CHARACTERS // 2]} […] {str(value)[-SHOWN_CHARACTERS // 2 :]}" if is_long else value


def _joined(step: Step, outcomes: dict[int, list[Any]], group: Group) -> Step:
    """Returns the step with this worker's new packs, and the counts and metrics of all workers' answers."""
    own = [
        ((index, n), each if isinstance(each, Exception) else (_trained(each), each.measured, [] if n else each.shown))
        for index, some in outcomes.items()
        for n, each in enumerate(some)
    ]
    everyone: list[Any] = [each for _, each in sorted(group.gather(own), key=lambda pair: pair[0])]
    for error in (each for each in everyone if isinstance(each, Exception)):
        raise error
    trained, parts, shown = zip(*everyone, strict=True)
    measured = {name: (math.fsum(x[name][0] for x in parts), sum(x[name][1] for x in parts)) for name in parts[0]}
    tokens = int(measured.pop("prompt_length")[0] + measured["answer_length"][0])
    packs = [Pack(index, [x for rollout in some for x in rollout.examples]) for index, some in outcomes.items()]
    packs = [pack for pack in packs if pack.examples]
    losses = {
        prompt.id: rollout.measured["loss"]
        for pack in step.packs
        for prompt, rollout in zip(pack.examples, outcomes[pack.index], strict=True)
        if "loss" in rollout.measured and rollout.measured["loss"][1]
    }
    return replace(
        step, packs=packs, tokens=tokens, supervised=sum(trained), measured=measured, shown=shown[0], losses=losses
    )


def _trained(rollout: Rollout) -> int:
    return sum(len(each.targets) for each in rollout.examples)


def logprob_gaps(losses: Tensor, examples: Sequence[Example]) -> Tensor:
    """Returns how far the trainer's log-probability of each token, which is minus its loss, is from the sampler's."""
    sampled = np.concatenate([each.loss_inputs["sampled_logprobs"] for each in examples], dtype=np.float32)
    return (losses + to_device(sampled, losses.device)).abs()
