"""Preference tuning on pairs of answers: DPO, IPO and SimPO, as TRL defines them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.data.examples import Example, Step
from truetune.kernels.transfer import to_device
from truetune.losses.objective import LossOutput, Objective
from truetune.model.forward.contract import ForwardOutput

[_DUMMY] = Objective.filler
NO_START = (0.0, 0.0)  # in place of the `start_logprobs`, for SimPO and for a filler


@dataclass
class PreferenceLoss(Objective):
    """The DPO, IPO or SimPO loss, as the job's `preference.loss` chooses.

    Each example is a chosen answer, with the rejected answer as its alternative. The loss is a mean over pairs, but
    `ce_loss` and `accuracy` are means over the step's chosen tokens.
    """

    chunk_scale = 3
    is_one_kernel = True
    filler = (replace(_DUMMY, alternatives=(replace(_DUMMY, shares_prompt=True),)),)

    def __post_init__(self) -> None:
        self.metrics = ("accuracy", *self.settings.method.metrics)
        self._per_token = 1.0

    def divisor(self, step: Step) -> int:
        return step.examples

    def start_step(self, step: Step) -> None:
        # The trainer divides every sum by the number of pairs. This factor makes that a mean over chosen tokens.
        self._per_token = step.examples / (step.supervised - step.in_alternatives)

    def loss_and_backward(self, output: ForwardOutput, examples: Sequence[Example]) -> LossOutput:
        logprobs, correct, backward = output.sequence_logprobs(self.chunk_scale)
        device = logprobs.device
        counts = to_device(np.array([_counts([each]) for each in examples], np.float32), device)
        at_start = [each.loss_inputs.get("start_logprobs", NO_START) for each in examples]
        start = to_device(np.array(at_start, np.float32), device)
        sums = _sums(logprobs, examples).requires_grad_()
        with torch.enable_grad():
            losses, rewards = self._losses(sums, start, counts)
            ce_losses = -sums[:, 0] * self._per_token
            losses = losses + self.settings.sft_weight * ce_losses
            [grad] = torch.autograd.grad(losses.sum(), sums)
        # Each token's log-probability has the gradient of the sum that it is a term of.
        owners = np.repeat(np.arange(grad.numel()), _counts(examples))
        backward(grad.flatten()[to_device(owners, grad.device)])
        chosen, rejected = rewards.detach().T
        metrics = {
            "accuracy": _sums(correct.float(), examples)[:, 0] * self._per_token,
            "reward_accuracy": (chosen > rejected).float(),
            "reward_margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
            "ce_loss": ce_losses.detach(),
        }
        return LossOutput(losses.detach(), chosen > rejected, metrics)

    def _losses(self, sums: Tensor, start: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each pair's loss[N], and the implicit rewards[N, 2] of its chosen and rejected answers.

        Each argument is [N, 2], with the chosen answer first. `sums` has the answers' log-probabilities, `start` has
        those under the model at its start, and `counts` has their numbers of tokens.
        """
        kind, beta = self.settings.loss, self.settings.beta
        rewards = beta * (sums / counts if kind == "simpo" else sums - start)
        if kind == "ipo":
            chosen, rejected = ((sums - start) / counts).T
            return (chosen - rejected - 1 / (2 * beta)).square(), rewards
        margin = self.settings.gamma if kind == "simpo" else 0.0
        return -F.logsigmoid(rewards[:, 0] - rewards[:, 1] - margin), rewards


def _counts(examples: Sequence[Example]) -> list[int]:
    """Returns each answer's number of supervised tokens, in the order chosen, rejected, chosen and so on."""
    return [len(each.targets) for example in examples for each in example.sequences]


def _sums(by_token: Tensor, examples: Sequence[Example]) -> Tensor:
    """Sums a value of each token over each answer. Returns [N, 2], with the chosen answer first."""
    return torch.stack([each.sum() for each in by_token.split(_counts(examples))]).view(-1, 2)
