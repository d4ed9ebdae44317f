"""GRPO: raises the log-probability of the answers that score above their group's mean, and lowers the others'.

There is one update for each step's samples, so no ratio needs clipping, and there is no KL term. The loss is TRL's
default: minus each token's advantage, averaged over the step's sampled tokens.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example, Step
from truetune.kernels.transfer import to_device
from truetune.losses.objective import LossOutput, StopRule
from truetune.losses.on_policy import OnPolicy, Rollout, answered, logprob_gaps, total
from truetune.model.forward.contract import ForwardOutput
from truetune.model.sampling.contract import Answer

EPSILON = 1e-4  # added to a group's standard deviation, to avoid dividing by almost zero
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

    An answer whose advantage is zero has no gradient, so it gets no forward or backward pass. A validation samples one
    answer to each prompt, and its loss is minus their mean reward.
    """

    metrics = ("logprob_gap",)
    stop_rule = FlatGroups()
    chunk_scale = 3

    def rollout(self, step: Step, is_training: bool) -> Step:
        temperature = self.settings.temperature
        if is_training:
            return self.sample_step(step, is_training, self.settings.group_size, temperature, _training_rollout)
        return self.sample_step(step, is_training, 1, temperature, _validation_rollout)

    def start_step(self, step: Step) -> None:
        # The loss is a mean over all sampled tokens, but the trainer divides only by the tokens that it runs.
        # Multiplying each weight by the share of tokens that are run corrects that.
        sampled_tokens, _ = step.measured["answer_length"]
        self._share_run = step.supervised / sampled_tokens

    def loss_and_backward(self, output: ForwardOutput, examples: Sequence[Example]) -> LossOutput:
        temperature = self.settings.temperature
        counts = [len(each.targets) for each in examples]
        by_token = np.repeat([self._share_run * each.loss_inputs["weight"] for each in examples], counts)
        weights = to_device(by_token.astype(np.float32), output.targets.device)

        def chunk_loss(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            """Returns a chunk's cross-entropy and hits, and overwrites `logits` with the weighted gradient."""
            found = output.cross_entropy_in_place(logits.div_(temperature), rows)
            logits.mul_(weights[rows, None] / temperature)
            return found

        losses, correct = map(torch.cat, zip(*output.apply_loss(chunk_loss, self.chunk_scale), strict=True))
        return LossOutput(-weights, correct, {"logprob_gap": logprob_gaps(losses, examples)})


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Returns the advantage of each answer in a group: (reward - mean) / standard deviation.

    An answer whose reward is None is left out of the mean and the deviation, and its advantage is 0.
    """
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    mean = np.mean(given)
    deviation = np.std(given, ddof=1) + EPSILON
    return [0.0 if reward is None else float((reward - mean) / deviation) for reward in rewards]


def _training_rollout(prompt: Example, answers: list[Answer], scored: list[dict[str, Any]]) -> Rollout:
    """Turns one prompt's scored answers into training examples, each weighted by its advantage."""
    rewards, measured = _rewards(scored)
    gains = advantages(rewards)
    weights: dict[tuple[int, ...], float] = {}  # equal answers are run once, with the sum of their advantages
    distinct: dict[tuple[int, ...], Answer] = {}
    for answer, gain in zip(answers, gains, strict=True):
        tokens = tuple(answer.tokens)
        weights[tokens] = gain + weights.get(tokens, 0)
        distinct[tokens] = answer
    # Sorting puts answers that begin alike next to each other, so that their common prefix is computed once.
    kept = [answered(prompt, distinct[tokens], weights[tokens]) for tokens in sorted(distinct) if weights[tokens]]
    shown = [
        {name: row[name] for name in ("prompt", "answer", "reference")}
        | {"reward": reward, "advantage": gain}
        | {f"rewards/{name}": score for name, score in row["scores"].items() if len(row["scores"]) > 1}
        | {f"{name} says": reason for name, reason in row.get("reasons", {}).items()}
        | {"id": row["id"]}
        for row, reward, gain in zip(scored, rewards, gains, strict=True)
    ]
    examples = [replace(each, shares_prompt=position > 0) for position, each in enumerate(kept)]
    return Rollout(examples, measured | {"flat_groups": total([not any(gains)])}, shown)


def _validation_rollout(prompt: Example, answers: list[Answer], scored: list[dict[str, Any]]) -> Rollout:
    """Returns a Rollout with one prompt's metrics and no examples.

    Its loss is minus the reward, so it needs no forward pass.
    """
    rewards, measured = _rewards(scored)
    return Rollout([], measured | {"loss": total(0 - reward for reward in rewards if reward is not None)}, [])


def _rewards(scored: list[dict[str, Any]]) -> tuple[list[float | None], dict[str, tuple[float, int]]]:
    """Returns each answer's reward, which is the sum of its scores, and the rewards' metrics.

    As in TRL, a score of None doesn't count. An answer whose scores are all None has the reward None.
    """
    given = [{name: score for name, score in row["scores"].items() if score is not None} for row in scored]
    each = {f"rewards/{name}": total(row[name] for row in given if name in row) for name in scored[0]["scores"]}
    rewards = [math.fsum(row.values()) if row else None for row in given]
    return rewards, {"reward": total(reward for reward in rewards if reward is not None)} | each
