"""What a model is trained to minimise, as a function of some rows of its logits."""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

# What an objective may report of each token beside its loss, by the metric's name.
TERMS = ("ce_loss", "kl_loss", "teacher_agreement", "teacher_loss", "top_k_mass")


@dataclass(frozen=True)
class LossOutput:
    losses: Tensor  # [S], one for each supervised token
    correct: Tensor  # [S], whether the likeliest token was the target
    terms: dict[str, Tensor] = field(default_factory=dict)  # each [S]

    @staticmethod
    def join(parts: list["LossOutput"]) -> "LossOutput":
        terms = {name: torch.cat([part.terms[name] for part in parts]) for name in parts[0].terms}
        return LossOutput(
            torch.cat([part.losses for part in parts]), torch.cat([part.correct for part in parts]), terms
        )


@dataclass(frozen=True)
class TeacherLogprobs:
    """What a teacher predicts at some supervised tokens, at the temperature of distillation."""

    log_probs: Tensor  # [S, V]; or, with `ids`, [S, K + 1], where the last is of all other tokens together
    ids: Tensor | None  # [S, K], the likeliest first
    losses: Tensor  # [S], the teacher's own cross-entropy
    vocabulary: int  # V: the leading rows that both heads have


class Objective(Protocol):
    def __call__(
        self, logits: Tensor, targets: Tensor, lesson: TeacherLogprobs | None = None, /
    ) -> tuple[LossOutput, Tensor]:
        """From logits[S, V] in fp32, which it may overwrite, and targets[S]: the scores, and the gradient
        of the summed loss with respect to the logits."""


def cross_entropy(logits: Tensor, targets: Tensor, lesson: TeacherLogprobs | None = None) -> tuple[LossOutput, Tensor]:
    rows = torch.arange(len(targets), device=targets.device)
    correct = logits.argmax(-1) == targets  # of equals the first, as greedy decoding takes
    margins = logits.sub_(logits.amax(-1, keepdim=True))[rows, targets]
    totals = logits.exp_().sum(-1)
    gradient = logits.div_(totals[:, None])
    gradient[rows, targets] -= 1
    return LossOutput(totals.log() - margins, correct), gradient


@dataclass(frozen=True)
class Distillation:
    """`alpha * T² * KL(teacher ‖ student) + (1 - alpha) * CE`, with the KL term at temperature T."""

    temperature: float
    alpha: float

    def __call__(
        self, logits: Tensor, targets: Tensor, lesson: TeacherLogprobs | None = None
    ) -> tuple[LossOutput, Tensor]:
        assert lesson is not None
        soft = logits[:, : lesson.vocabulary] / self.temperature
        terms, slope = _against_all(soft, lesson) if lesson.ids is None else _against_top(soft, lesson, lesson.ids)
        hard, gradient = cross_entropy(logits, targets)
        gradient.mul_(1 - self.alpha)[:, : lesson.vocabulary].add_(slope, alpha=self.alpha * self.temperature)
        losses = self.alpha * self.temperature**2 * terms["kl_loss"] + (1 - self.alpha) * hard.losses
        return LossOutput(
            losses, hard.correct, terms | {"ce_loss": hard.losses, "teacher_loss": lesson.losses}
        ), gradient


def _against_all(soft: Tensor, lesson: TeacherLogprobs) -> tuple[dict[str, Tensor], Tensor]:
    """The terms, and the KL term's gradient with respect to `soft`."""
    agreement = soft.argmax(-1) == lesson.log_probs.argmax(-1)
    divergence, slope = _divergence(lesson.log_probs, soft)
    return {"kl_loss": divergence, "teacher_agreement": agreement}, slope


def _against_top(soft: Tensor, lesson: TeacherLogprobs, ids: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """As `_against_all`, with the tokens outside `ids` as one. The student shares that one's mass out as it likes."""
    top = soft.gather(-1, ids)
    agreement = soft.argmax(-1) == ids[:, 0]
    rest, _, shares = pool_the_rest(soft, ids)
    divergence, slope = _divergence(lesson.log_probs, torch.cat([top, rest[:, None]], -1))
    terms = {"kl_loss": divergence, "teacher_agreement": agreement, "top_k_mass": 1 - lesson.log_probs[:, -1].exp()}
    return terms, shares.mul_(slope[:, -1:]).scatter_(-1, ids, slope[:, :-1])


def pool_the_rest(values: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the values[S, V] outside ids[S, K]: their logsumexp, their largest, and their softmax, in place.

    One minus the mass of `ids` would round to nothing when a model is sure.
    """
    largest = values.scatter_(-1, ids, torch.finfo(values.dtype).min / 2).amax(-1)
    totals = values.sub_(largest[:, None]).exp_().sum(-1)
    return largest + totals.log(), largest, values.div_(totals[:, None])


def _divergence(teacher: Tensor, soft: Tensor) -> tuple[Tensor, Tensor]:
    student, probs = soft.log_softmax(-1), teacher.exp()
    # A token that the teacher rules out adds nothing, and not 0 times infinity.
    gaps = torch.sub(teacher, student, out=soft).mul_(probs).masked_fill_(probs == 0, 0)
    return gaps.sum(-1), student.exp_().sub_(probs)
