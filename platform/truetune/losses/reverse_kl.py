"""On-policy distillation: `KL(student ‖ teacher)` at each token of the answers that the student samples.

As in GKD, no gradient goes through the sampling.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from truetune.data.examples import Example, Step
from truetune.losses.distillation import Distillation
from truetune.losses.objective import LossOutput
from truetune.losses.on_policy import OnPolicy, Rollout, answered, logprob_gaps
from truetune.model.forward.contract import ForwardOutput
from truetune.model.sampling.contract import Answer


@dataclass
class ReverseKL(OnPolicy, Distillation):
    """Samples one answer to each prompt, and moves the student towards the teacher at each of its tokens."""

    validation_metric = "loss"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.metrics = ("kl_loss", "teacher_agreement", "teacher_loss", "logprob_gap")

    def rollout(self, step: Step, is_training: bool) -> Step:
        return self.sample_step(step, is_training, count=1, temperature=1.0, learn=_rollout_of)

    def prepare(self, examples: Sequence[Example]) -> Any:
        """Returns the teacher's output for the sampled answers, and the examples themselves."""
        return self.teacher(examples, 1.0), examples

    def loss_and_backward(self, output: ForwardOutput, prepared: Any) -> LossOutput:
        teacher_logprobs_at, examples = prepared

        def chunk_loss(logits: Tensor, rows: slice) -> LossOutput:
            """Returns the losses of one chunk of sampled tokens, and overwrites `logits` with their gradient."""
            teacher = teacher_logprobs_at(rows, logits.shape[-1])
            student = logits[:, : teacher.vocabulary].log_softmax(-1)
            targets = output.targets[rows]
            likeliest = student.argmax(-1)
            own_losses = -student.gather(1, targets[:, None])[:, 0]
            gaps = student - teacher.logprobs
            probs = student.exp_()
            gaps.masked_fill_(probs == 0, 0)  # a token that the student rules out adds nothing
            losses = torch.linalg.vecdot(probs, gaps)
            logits[:, : teacher.vocabulary] = gaps.sub_(losses[:, None]).mul_(probs)
            logits[:, teacher.vocabulary :] = 0
            metrics = {"kl_loss": losses, "teacher_agreement": likeliest == teacher.logprobs.argmax(-1)}
            return LossOutput(
                losses, likeliest == targets, metrics | {"teacher_loss": teacher.losses, "own": own_losses}
            )

        joined = LossOutput.join(output.apply_loss(chunk_loss, self.chunk_scale))
        gaps = logprob_gaps(joined.metrics.pop("own"), examples)
        return replace(joined, metrics=joined.metrics | {"logprob_gap": gaps})


def _rollout_of(prompt: Example, answers: list[Answer], scored: list[dict[str, Any]]) -> Rollout:
    """Turns a prompt's sampled answers into training examples, all with the same weight."""
    shown = [{name: row[name] for name in ("prompt", "answer", "reference", "id")} for row in scored]
    return Rollout([answered(prompt, answer) for answer in answers], {}, shown)
