"""A reward model's loss, as TRL defines it: minus the log-sigmoid of the chosen answer's lead over the rejected one."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.data.examples import Example, Step
from truetune.losses.objective import LossOutput, Objective
from truetune.losses.pairs import PairObjective
from truetune.model.forward.contract import ForwardOutput


class RewardLoss(Objective):
    """Each example is a chosen answer with the rejected one as its alternative. The head reads their stop tokens."""

    metrics = ("reward_accuracy", "reward_margin")
    filler = PairObjective.filler

    def divisor(self, step: Step) -> int:
        return step.examples

    def loss_and_backward(self, output: ForwardOutput, examples: Sequence[Example]) -> LossOutput:
        def margins_of(scores: Tensor, rows: slice) -> Tensor:
            """Takes scores[2 N, 1], and overwrites them with the loss's gradient."""
            margins = scores[0::2, 0] - scores[1::2, 0]
            scores[1::2, 0] = torch.sigmoid(-margins)
            scores[0::2, 0] = -torch.sigmoid(-margins)
            return margins

        [margins] = output.apply_loss(margins_of, chunks=[slice(0, 2 * len(examples))])
        metrics = {"reward_accuracy": (margins > 0).float(), "reward_margin": margins}
        return LossOutput(-F.logsigmoid(margins), margins > 0, metrics)
