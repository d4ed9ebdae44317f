"""Supervised fine-tuning: the cross-entropy of the supervised tokens."""

from truetune.losses.objective import LossOutput, Objective
from truetune.model.forward.contract import ForwardOutput


class CrossEntropy(Objective):
    chunk_scale = 3  # it works in place, so it has room for larger chunks, each of which reads the whole head
    is_one_kernel = True

    def loss_and_backward(self, output: ForwardOutput, prepared: object) -> LossOutput:
        return LossOutput(*output.cross_entropy(self.chunk_scale))
