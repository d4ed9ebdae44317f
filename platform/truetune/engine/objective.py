"""What a model is trained to minimise, as a function of some rows of its logits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scores:
    losses: Tensor  # [S], one for each supervised token
    correct: Tensor  # [S], whether the likeliest token was the target

    @staticmethod
    def join(parts: list["Scores"]) -> "Scores":
        return Scores(torch.cat([part.losses for part in parts]), torch.cat([part.correct for part in parts]))


# From logits[S, V] in fp32, which it may overwrite, and targets[S]: the scores, and the gradient
# of the summed loss with respect to the logits.
Objective = Callable[[Tensor, Tensor], tuple[Scores, Tensor]]


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Scores, Tensor]:
    rows = torch.arange(len(targets), device=targets.device)
    margins = logits.sub_(logits.amax(-1, keepdim=True))[rows, targets]
    totals = logits.exp_().sum(-1)
    gradient = logits.div_(totals[:, None])
    gradient[rows, targets] -= 1
    return Scores(totals.log() - margins, margins == 0), gradient
