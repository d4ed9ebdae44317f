"""Distillation: `alpha * T² * KL(teacher ‖ student) + (1 - alpha) * CE`, with the KL term at temperature T."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.data.examples import Example
from truetune.losses.objective import LossOutput, Objective
from truetune.losses.teacher import TeacherLogprobs, TeacherOutput, pool_the_rest
from truetune.model.forward.contract import ForwardOutput


@dataclass
class Distillation(Objective):
    """Trains the student on a manifest's tokens, towards both the teacher's probabilities and the targets."""

    validation_metric = "ce_loss"  # so that `val_loss` compares with that of a run with no teacher
    logit_copies = 6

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

    def prepare(self, examples: Sequence[Example]) -> TeacherOutput:
        """Runs the teacher on the micro-batch, or reads its cached log-probabilities."""
        return self.teacher(examples, self.settings.temperature)

    def loss_and_backward(self, output: ForwardOutput, teacher_logprobs_at: TeacherOutput) -> LossOutput:
        temperature, alpha = self.settings.temperature, self.settings.alpha

        def chunk_loss(logits: Tensor, rows: slice) -> LossOutput:
            """Returns the losses of one chunk of supervised tokens, and overwrites `logits` with their gradient."""
            teacher = teacher_logprobs_at(rows, logits.shape[-1])
            soft = logits[:, : teacher.vocabulary] / temperature
            if teacher.ids is None:
                metrics, grad_soft = _full_kl(soft, teacher)
            else:
                metrics, grad_soft = _top_k_kl(soft, teacher, teacher.ids)
            ce_losses, correct = output.cross_entropy_in_place(logits, rows)  # which leaves its gradient in `logits`
            logits.mul_(1 - alpha)
            logits[:, : teacher.vocabulary].add_(grad_soft, alpha=alpha * temperature)
            losses = alpha * temperature**2 * metrics["kl_loss"] + (1 - alpha) * ce_losses
            return LossOutput(losses, correct, metrics | {"ce_loss": ce_losses, "teacher_loss": teacher.losses})

        return LossOutput.join(output.apply_loss(chunk_loss, self.chunk_scale))


def _full_kl(soft: Tensor, teacher: TeacherLogprobs) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the metrics of the KL term over the whole vocabulary, and that term's gradient.

    `soft[S, V]` is the student's logits divided by the temperature. The gradient is with respect to `soft`.
    """
    agreement = soft.argmax(-1) == teacher.logprobs.argmax(-1)
    divergence, grad = _kl(teacher.logprobs, soft)
    return {"kl_loss": divergence, "teacher_agreement": agreement}, grad


def _top_k_kl(soft: Tensor, teacher: TeacherLogprobs, ids: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the metrics of the KL term against a teacher's top k tokens, and that term's gradient.

    The KL is over K + 1 classes: the tokens `ids[S, K]`, and all other tokens pooled into one. So the loss doesn't care
    how the student divides the pooled probability. The gradient is with respect to `soft[S, V]`.
    """
    agreement = soft.argmax(-1) == ids[:, 0]
    top = soft.gather(-1, ids)
    rest, shares = pool_the_rest(soft, ids)
    divergence, grad = _kl(teacher.logprobs, torch.cat([top, rest[:, None]], -1))
    metrics = {"kl_loss": divergence, "teacher_agreement": agreement, "top_k_mass": 1 - teacher.logprobs[:, -1].exp()}
    return metrics, shares.mul_(grad[:, -1:]).scatter_(-1, ids, grad[:, :-1])


def _kl(teacher: Tensor, soft: Tensor) -> tuple[Tensor, Tensor]:
    """Returns KL(teacher ‖ student) at each token, and its gradient with respect to `soft`.

    `teacher` holds log-probabilities. `soft` holds the student's logits, and is overwritten.
    """
    student = soft.log_softmax(-1)
    probs = teacher.exp()
    terms = torch.sub(teacher, student, out=soft).mul_(probs)
    terms.masked_fill_(probs == 0, 0)  # a token that the teacher rules out adds nothing, and not 0 times infinity
    return terms.sum(-1), student.exp_().sub_(probs)
