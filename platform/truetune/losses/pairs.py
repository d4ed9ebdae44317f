"""What every loss on preference pairs shares. `preference.py` has the ones that Truetune ships."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from truetune.data.examples import Example, Step
from truetune.kernels.transfer import to_device
from truetune.losses.objective import LossOutput, Objective
from truetune.model.forward.contract import ForwardOutput

[_DUMMY] = Objective.filler
NO_START = (0.0, 0.0)  # in place of the `start_logprobs`, for SimPO and for a filler


@dataclass(frozen=True)
class PairLogprobs:
    """The figures of N pairs. Those that are [N, 2] have the chosen answer first, and the rejected one second."""

    sums: Tensor  # [N, 2]: each answer's log-probability, under autograd
    at_start: Tensor  # [N, 2]: the same under the model at its start, if the `Method` asks for them; else zeros
    counts: Tensor  # [N, 2]: each answer's number of tokens
    ce_losses: Tensor  # [N]: their mean over a step is the cross-entropy of the step's chosen tokens


@dataclass
class PairObjective(Objective):
    """A loss that is a mean over preference pairs. A subclass writes only `pair_losses`.

    Each example is a chosen answer, with the rejected answer as its alternative. The perplexity, the token accuracy and
    `ce_loss` are those of the step's chosen tokens. The subclass's `Method` lists `ce_loss` among its metrics.
    """

    chunk_scale = 3
    is_one_kernel = True
    filler = (replace(_DUMMY, alternatives=(replace(_DUMMY, shares_prompt=True),)),)

    def __post_init__(self) -> None:
        self.metrics = tuple(dict.fromkeys(["accuracy", *self.settings.method.metrics, "ce_loss"]))
        self._per_token = 1.0

    def divisor(self, step: Step) -> int:
        return step.examples

    def start_step(self, step: Step) -> None:
        # The trainer divides every sum by the number of pairs. This factor makes that a mean over chosen tokens.
        self._per_token = step.examples / (step.supervised - step.in_alternatives)

    @abstractmethod
    def pair_losses(self, pairs: PairLogprobs) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each pair's loss[N], and its value[N] of each metric that the `Method` declares, but `ce_loss`."""

    def loss_and_backward(self, output: ForwardOutput, examples: Sequence[Example]) -> LossOutput:
        logprobs, correct, backward = output.sequence_logprobs(self.chunk_scale)
        device = logprobs.device
        counts = to_device(np.array([_counts([each]) for each in examples], np.float32), device)
        at_start = [each.loss_inputs.get("start_logprobs", NO_START) for each in examples]
        start = to_device(np.array(at_start, np.float32), device)
        sums = _sums(logprobs, examples).requires_grad_()
        with torch.enable_grad():
            pairs = PairLogprobs(sums, start, counts, ce_losses=-sums[:, 0] * self._per_token)
            losses, metrics = self.pair_losses(pairs)
            [grad] = torch.autograd.grad(losses.sum(), sums)
        # Each token's log-probability has the gradient of the sum that it is a term of.
        owners = np.repeat(np.arange(grad.numel()), _counts(examples))
        backward(grad.flatten()[to_device(owners, grad.device)])
        accuracy = _sums(correct.float(), examples)[:, 0] * self._per_token
        metrics = {"accuracy": accuracy, **metrics, "ce_loss": pairs.ce_losses}
        prefers_chosen = sums[:, 0] > sums[:, 1]
        return LossOutput(
            losses.detach(), prefers_chosen, {name: each.detach().float() for name, each in metrics.items()}
        )


def _counts(examples: Sequence[Example]) -> list[int]:
    """Returns each answer's number of supervised tokens, in the order chosen, rejected, chosen and so on."""
    return [len(each.targets) for example in examples for each in example.sequences]


def _sums(by_token: Tensor, examples: Sequence[Example]) -> Tensor:
    """Sums a value of each token over each answer. Returns [N, 2], with the chosen answer first."""
    return torch.stack([each.sum() for each in by_token.split(_counts(examples))]).view(-1, 2)
