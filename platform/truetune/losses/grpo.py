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

EPSILON = 1e-4  # added to a group's deviation
FLAT_STEPS, FLAT_GROUPS = 20, 160  # a run stops once so many steps in a row, and so many groups, were all flat
NO_SIGNAL = (
    "every answer to a prompt got the same reward, so there was nothing to learn from. If that reward is high, use "
    "harder prompts. If it is low, fine-tune the model first, add a reward that gives partial credit, or raise "
    "grpo.group_size or grpo.max_new_tokens. The run's rollouts.json in MLflow shows the answers."
)


class FlatGroups(StopRule):
    """Ends a run whose groups stay flat: all the answers to a prompt get the same reward."""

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
    """The GRPO objective.

    Only answers with an advantage are run again, so a flat group, whose rewards are all equal, costs nothing more.
    A validation samples one answer to each prompt, and its loss is minus their mean reward.
    """

    metrics = ("logprob_gap",)
    stop_rule = FlatGroups()
    chunk_scale = 3

    def rollout(self, step: Step, is_training: bool) -> Step:
        count, learn = (self.settings.group_size, _group) if is_training else (1, _validated)
        return self.sample_step(step, is_training, count, self.settings.temperature, learn)

    def start_step(self, step: Step) -> None:
        self._share_run = step.supervised / step.measured["answer_length"][0]  # the trainer divides by those it runs

    def loss_and_backward(self, output: ForwardOutput, examples: Sequence[Example]) -> LossOutput:
        temperature, counts = self.settings.temperature, [len(each.targets) for each in examples]
        by_token = np.repeat([self._share_run * each.loss_inputs["weight"] for each in examples], counts)
        weights = to_device(by_token.astype(np.float32), output.targets.device)

        def chunk_loss(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            found = output.cross_entropy_in_place(logits.div_(temperature), rows)
            logits.mul_(weights[rows, None] / temperature)
            return found

        losses, correct = map(torch.cat, zip(*output.apply_loss(chunk_loss, self.chunk_scale), strict=True))
        return LossOutput(-weights, correct, {"logprob_gap": logprob_gaps(losses, examples)})


def advantages(rewards: Sequence[float | None]) -> list[float]:
    """Returns each reward less the group's mean, over the group's deviation. An answer with no reward has none."""
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [0.0] * len(rewards)
    mean, deviation = np.mean(given), np.std(given, ddof=1) + EPSILON
    return [0.0 if reward is None else float((reward - mean) / deviation) for reward in rewards]


def _group(prompt: Example, answers: list[Answer], scored: list[dict[str, Any]]) -> Rollout:
    rewards, measured = _rewards(scored)
    gains, distinct = advantages(rewards), dict[tuple[int, ...], Example]()
    for answer, gain in zip(answers, gains, strict=True):  # equal answers are run once
        earlier = distinct.get(tuple(answer.tokens))
        distinct[tuple(answer.tokens)] = answered(
            prompt, answer, gain + (earlier.loss_inputs["weight"] if earlier else 0)
        )
    # In sorted order, neighbours share the longest openings.
    kept = [distinct[tokens] for tokens in sorted(distinct) if distinct[tokens].loss_inputs["weight"]]
    shown = [
        {name: row[name] for name in ("prompt", "answer", "reference")}
        | {"reward": reward, "advantage": gain}
        | {f"rewards/{name}": score for name, score in row["scores"].items() if len(row["scores"]) > 1}
        | {f"{name} says": reason for name, reason in row.get("reasons", {}).items()}
        | {"id": row["id"]}
        for row, reward, gain in zip(scored, rewards, gains, strict=True)
    ]
    examples = [replace(each, shares_prompt=bool(n)) for n, each in enumerate(kept)]
    return Rollout(examples, measured | {"flat_groups": total([not any(gains)])}, shown)


def _validated(prompt: Example, answers: list[Answer], scored: list[dict[str, Any]]) -> Rollout:
    rewards, measured = _rewards(scored)
    return Rollout([], measured | {"loss": total(0 - reward for reward in rewards if reward is not None)}, [])


def _rewards(scored: list[dict[str, Any]]) -> tuple[list[float | None], dict[str, tuple[float, int]]]:
    """Returns each answer's sum of scores, and their totals. As in TRL, a scorer that gives None doesn't count."""
    given = [{name: score for name, score in row["scores"].items() if score is not None} for row in scored]
    each = {f"rewards/{name}": total(row[name] for row in given if name in row) for name in scored[0]["scores"]}
    rewards = [math.fsum(row.values()) if row else None for row in given]
    return rewards, {"reward": total(reward for reward in rewards if reward is not None)} | each
