"""GRPO: raises the log-probability of the answers that score above their group's mean, and lowers the others'.

The loss is TRL's default: each token's clipped ratio times its advantage, plus any KL term, averaged over the step's
sampled tokens. The ratio is to the model before the step's first update, so with one update it is 1.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.conversation import transcript
from truetune.data.examples import Example, Step
from truetune.errors import InputError
from truetune.kernels.transfer import to_device
from truetune.losses.objective import LossOutput, StopRule
from truetune.losses.on_policy import OnPolicy, Rollout, answered, logprob_gaps, total
from truetune.model.forward.contract import ForwardOutput
from truetune.model.sampling.contract import Answer

EPSILON = 1e-4  # added to a group's standard deviation, to avoid dividing by almost zero
# An answer that is over this many times as likely to the trainer as it was to a server is left out, as in TRL.
MOST_CORRECTION = 3.0
WIDEST_GAP = 0.25  # between a server's log-probabilities and the trainer's, on average. Rounding gives under 0.05.
# A run stops once at least FLAT_STEPS steps in a row, with at least FLAT_GROUPS groups among them, were all flat.
FLAT_STEPS = 20
FLAT_GROUPS = 160
NO_SIGNAL = (
    "every answer to a prompt got the same reward, so there was nothing to learn from. If that reward is high, use "
    "harder prompts. If it is low, fine-tune the model first, add a reward that gives partial credit, or raise "
    "grpo.group_size or grpo.max_new_tokens. The run's rollouts.json in MLflow shows the answers."
)


class FlatGroups(StopRule):
    """Ends a run whose groups stay flat. A group is flat if all the answers to its prompt get the same reward."""

    def is_idle(self, metrics: Mapping[str, float]) -> bool:
        return metrics["flat_groups"] == 1

    def is_met(self, idle_steps: int, batch_size: int) -> bool:
        return idle_steps >= FLAT_STEPS and idle_steps * batch_size >= FLAT_GROUPS

    def failure(self, steps: int) -> str:
        return f"grpo.rewards: in each of the first {steps} steps, {NO_SIGNAL}"

    def warning(self, idle_steps: int, steps: int) -> str:
        if idle_steps == steps:
            return f"The model is unchanged: in each step {NO_SIGNAL}"
        return (
            f"Training ended at step {steps}: for {idle_steps} steps, every answer to a prompt got the same reward. "
            "If it is high, the model has mastered these prompts. If not, start again with a lower "
            "train.learning_rate."
        )


class GrpoLoss(OnPolicy):
    """The GRPO objective: samples a group of answers to each prompt, and weights each by its advantage.

    Without a KL term, an answer whose advantage is zero has no gradient, so it gets no forward or backward pass. A
    validation samples one answer to each prompt, and its loss is minus their mean reward.
    """

    stop_rule = FlatGroups()
    chunk_scale = 3
    is_one_kernel = True
    filler = (OnPolicy.filler[0].with_inputs(advantage=0.0, at_start=np.zeros(1), before=[]),)

    def __post_init__(self) -> None:
        self.updates = self.settings.updates
        self.metrics = (
            "logprob_gap",
            *(["kl"] if self.settings.kl else []),
            *(["clipped"] if self.updates > 1 else []),
        )

    def rollout(self, step: Step, is_training: bool) -> Step:
        settings = self.settings
        if not is_training:
            return self.sample_step(step, False, 1, settings.temperature, partial(_validation_rollout, settings))
        step = self.sample_step(step, True, settings.group_size, settings.temperature, self._training_rollout)
        if not settings.kl:
            return step
        assert self.passes
        with self.passes.at_start():
            found = [each for _, some in self.passes.apply(step, self._logprobs) for each in some]
        own = [example for pack in step.packs for example in pack.examples]
        return step.with_examples([x.with_inputs(at_start=each) for x, each in zip(own, found, strict=True)])

    def start_step(self, step: Step) -> None:
        # The loss is a mean over all tokens that count, but the trainer divides only by the tokens that it runs.
        # Multiplying each weight by the share of tokens that are run corrects that.
        self._share_run = step.supervised / max(step.counted, 1)

    def run(self, examples: Sequence[Example], grad_scale: float | None) -> ForwardOutput:
        return super().run(examples, grad_scale).at_temperature(self.settings.temperature)

    def loss_and_backward(self, output: ForwardOutput, examples: Sequence[Example]) -> LossOutput:
        logprobs, correct, backward = output.sequence_logprobs(self.chunk_scale)
        logprobs.requires_grad_()
        with torch.enable_grad():
            counts = [len(each.targets) for each in examples]
            found = [self._terms(*pair) for pair in zip(examples, logprobs.split(counts), strict=True)]
            losses, kl, clipped = map(torch.cat, zip(*found, strict=True))
            backward(*torch.autograd.grad(losses.sum(), logprobs))
        metrics = {"logprob_gap": logprob_gaps(-logprobs.detach(), examples), "kl": kl.detach(), "clipped": clipped}
        return LossOutput(losses.detach(), correct, {name: metrics[name] for name in self.metrics})

    def check_step(self, metrics: Mapping[str, float]) -> None:
        if self.sampling and self.sampling.server and (gap := metrics.get("logprob_gap", 0)) > WIDEST_GAP:
            raise InputError(
                f"sampler.url: the server's log-probabilities are {gap:.2f} from the trainer's on average, so it has "
                "other weights. Serve the job's model.name at its revision, unquantised. The weights are unchanged."
            )

    def _terms(self, example: Example, logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns, for each token of one answer: its loss, its KL from the start, and whether it was clipped."""
        settings, inputs = self.settings, example.loss_inputs
        if not inputs["before"] or not inputs["weight"]:  # the step's first update, or a filler
            inputs["before"][:] = [logprobs.detach()]
        [before] = inputs["before"]
        log_ratios = logprobs - before
        ratios = (log_ratios.mean().expand_as(log_ratios) if settings.ratio == "sequence" else log_ratios).exp()
        bounded = ratios.clamp(1 - settings.clip, 1 + (settings.clip_high or settings.clip))
        gains, bounded_gains = inputs["advantage"] * ratios, inputs["advantage"] * bounded
        losses, kl = -torch.minimum(gains, bounded_gains), torch.zeros_like(before)
        if self.sampling and self.sampling.server:
            correction = (before.sum() - math.fsum(inputs["sampled_logprobs"])).exp()
            losses = losses * torch.where(correction > MOST_CORRECTION, 0, correction)
        if settings.kl:
            behind = to_device(inputs["at_start"].astype(np.float32), logprobs.device) - logprobs
            kl = (behind.exp() - behind - 1) * log_ratios.exp()
        return self._share_run * inputs["weight"] * (losses + settings.kl * kl), kl, (bounded_gains < gains).float()

    def _logprobs(self, examples: Sequence[Example]) -> list[np.ndarray]:
        logprobs = self.run(examples, None).logprobs().cpu().numpy()
        return np.split(logprobs, np.cumsum([len(each.targets) for each in examples[:-1]], dtype=int))

    def _training_rollout(self, prompt: Example, answers: list[Answer], scored: list[dict[str, Any]]) -> Rollout:
        """Turns one prompt's scored answers into training examples, each with its advantage."""
        assert self.sampling
        settings, task = self.settings, self.sampling.task
        rewards, measured = _rewards(scored, settings)
        gains = advantages(rewards, settings.advantage == "scaled")
        counted = [
            (x, gain)
            for x, gain in zip(answers, gains, strict=True)
            if task.has_stopped(x) or not settings.skip_cut_off
        ]
        # Equal answers are run once. Sorting puts those that begin alike together, so that their prefix is shared.
        keyed = [((tuple(x.tokens), gain, tuple(x.logprobs) if self.sampling.server else ()), x) for x, gain in counted]
        copies, distinct = Counter(key for key, _ in keyed), dict(keyed)
        kept = [
            answered(prompt, distinct[key], copies[key]).with_inputs(advantage=key[1], before=[])
            for key in sorted(distinct)
            if key[1] or settings.kl
        ]
        shown = [
            {name: row[name] for name in ("prompt", "answer", "reference")}
            | ({"turns": transcript(row["turns"])} if "turns" in row else {})
            | {"reward": reward, "advantage": gain}
            | {f"rewards/{name}": score for name, score in row["scores"].items() if len(row["scores"]) > 1}
            | {f"{name} says": reason for name, reason in row.get("reasons", {}).items()}
            | {"id": row["id"]}
            for row, reward, gain in zip(scored, rewards, gains, strict=True)
        ]
        examples = [replace(each, shares_prompt=position > 0) for position, each in enumerate(kept)]
        measured |= {
            "flat_groups": total([not any(gains)]),
            "counted_tokens": total(len(x.logprobs) for x, _ in counted),
        }
        return Rollout(examples, measured, shown)


def advantages(rewards: Sequence[float | None], is_scaled: bool = True) -> list[float]:
    """Returns the advantage of each answer in a group: reward - mean, which if it `is_scaled` is over their deviation.

    An answer whose reward is None is left out of the mean and the deviation, and its advantage is 0.
    """
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    mean = np.mean(given)
    deviation = np.std(given, ddof=1) + EPSILON if is_scaled else 1
    return [0.0 if reward is None else float((reward - mean) / deviation) for reward in rewards]


def _validation_rollout(settings: Any, prompt: Example, answers: list[Answer], scored: list[dict[str, Any]]) -> Rollout:
    """Returns a Rollout with one prompt's metrics and no examples.

    Its loss is minus the reward, so it needs no forward pass.
    """
    rewards, measured = _rewards(scored, settings)
    return Rollout([], measured | {"loss": total(0 - reward for reward in rewards if reward is not None)}, [])


def _rewards(scored: list[dict[str, Any]], settings: Any) -> tuple[list[float | None], dict[str, tuple[float, int]]]:
    """Returns each answer's reward, which is the weighted sum of its scores, and the rewards' metrics.

    As in TRL, a score of None doesn't count. An answer whose scores are all None has the reward None.
    """
    names = list(scored[0]["scores"])
    weights = dict(zip(names, settings.reward_weights or [1] * len(names), strict=True))
    given = [{name: score for name, score in row["scores"].items() if score is not None} for row in scored]
    each = {f"rewards/{name}": total(row[name] for row in given if name in row) for name in names}
    rewards = [math.fsum(weights[name] * row[name] for name in row) if row else None for row in given]
    return rewards, {"reward": total(reward for reward in rewards if reward is not None)} | each
