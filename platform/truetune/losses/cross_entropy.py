"""Supervised fine-tuning: the cross-entropy of the supervised tokens."""

from truetune.losses.objective import LossOutput, Objective
from truetune.model.forward.contract import ForwardOutput


class CrossEntropy(Objective):
    """The objective of supervised fine-tuning. It is the default, for a job with no objective section."""

    # The loss works in place, which leaves room for larger chunks, and so the head's matrix is read less often.
    chunk_scale = 3
    is_one_kernel = True

    def loss_and_backward(self, output: ForwardOutput, prepared: object) -> LossOutput:
        return LossOutput(*output.cross_entropy(self.chunk_scale))
