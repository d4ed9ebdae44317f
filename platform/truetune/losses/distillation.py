"""Distillation: `alpha * T² * KL(teacher ‖ student) + (1 - alpha) * CE`, with the KL term at temperature T."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truetune.data.examples import Example
from truetune.kernels.torch_ops import divergence
from truetune.losses.objective import LossOutput, Objective
from truetune.losses.teacher import LiveTeacher, TeacherLogits, TeacherLogprobs, TeacherOutput, pool_the_rest
from truetune.model.forward.contract import ForwardOutput


@dataclass
class Distillation(Objective):
    """Trains the student on a manifest's tokens, towards both the teacher's probabilities and the targets."""

    validation_metric = "ce_loss"  # so that `val_loss` compares with that of a run with no teacher
    logit_copies = 3

    def __post_init__(self) -> None:
        assert self.load_teacher
        self.teacher = self.load_teacher()
        self.metrics = ("ce_loss", "kl_loss", "teacher_agreement", "teacher_loss", *self.teacher.metrics)

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[Sequence[Example]]:
        """Yields micro-batches that are small enough for both the student and the teacher.

        Each model then runs once for each micro-batch, which keeps sharded workers in step.
        """
        for some in self.forward.micro_batches(examples):
            yield from self.teacher.micro_batches(some)

    def prepare(self, examples: Sequence[Example]) -> TeacherLogits | TeacherOutput:
        """Runs the teacher on the micro-batch, or reads its cached log-probabilities."""
        if isinstance(self.teacher, LiveTeacher):
            return self.teacher.logits(examples)
        return self.teacher(examples, self.settings.temperature)

    def loss_and_backward(self, output: ForwardOutput, prepared: Any) -> LossOutput:
        if isinstance(self.teacher, LiveTeacher):
            return self._over_all_tokens(output, prepared)
        return self._over_top_k(output, prepared)

    def _over_all_tokens(self, output: ForwardOutput, teachers_logits_at: TeacherLogits) -> LossOutput:
        """Computes the loss in one kernel, from both models' logits."""
        settings = output.head.transform, self.settings.temperature, self.settings.alpha

        def kernel(outputs: Tensor, rows: slice, grad_scale: float) -> Tensor:
            teacher, targets = teachers_logits_at(rows), output.targets[rows]
            return output.device.kernels.distillation(outputs, teacher, targets, *settings, grad_scale)

        ce, kl, teachers_ce, correct, agrees = torch.cat(output.apply_kernel(kernel, self.chunk_scale), 1)
        metrics = {"kl_loss": kl, "teacher_agreement": agrees.bool(), "ce_loss": ce, "teacher_loss": teachers_ce}
        return LossOutput(self._blend(kl, ce), correct.bool(), metrics)

    def _over_top_k(self, output: ForwardOutput, teacher_logprobs_at: TeacherOutput) -> LossOutput:
        temperature, alpha = self.settings.temperature, self.settings.alpha

        def chunk_loss(logits: Tensor, rows: slice) -> LossOutput:
            """Returns the losses of one chunk of supervised tokens, and overwrites `logits` with their gradient."""
            teacher = teacher_logprobs_at(rows, logits.shape[-1])
            assert teacher.ids is not None
            metrics, grad_soft = _top_k_kl(logits[:, : teacher.vocabulary] / temperature, teacher, teacher.ids)
            ce_losses, correct = output.cross_entropy_in_place(logits, rows)  # which leaves its gradient in `logits`
            logits.mul_(1 - alpha)
            logits[:, : teacher.vocabulary].add_(grad_soft, alpha=alpha * temperature)
            losses = self._blend(metrics["kl_loss"], ce_losses)
            return LossOutput(losses, correct, metrics | {"ce_loss": ce_losses, "teacher_loss": teacher.losses})

        return LossOutput.join(output.apply_loss(chunk_loss, self.chunk_scale))

    def _blend(self, kl: Tensor, cross_entropy: Tensor) -> Tensor:
        alpha = self.settings.alpha
        return alpha * self.settings.temperature**2 * kl + (1 - alpha) * cross_entropy


def _top_k_kl(soft: Tensor, teacher: TeacherLogprobs, ids: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the metrics of the KL term against a teacher's top k tokens, and that term's gradient.

    The KL is over K + 1 classes: the tokens `ids[S, K]`, and all other tokens pooled into one. So the loss doesn't care
    how the student divides the pooled probability. The gradient is with respect to `soft[S, V]`.
    """
    agreement = soft.argmax(-1) == ids[:, 0]
    top = soft.gather(-1, ids)
    rest, shares = pool_the_rest(soft, ids)
    losses, grad = divergence(teacher.logprobs, torch.cat([top, rest[:, None]], -1))
    metrics = {"kl_loss": losses, "teacher_agreement": agreement, "top_k_mass": 1 - teacher.logprobs[:, -1].exp()}
    return metrics, shares.mul_(grad[:, -1:]).scatter_(-1, ids, grad[:, :-1])
