"""What a model does to its head's output to get its logits."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    """`scale * x`, and with a soft cap `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, outputs: Tensor) -> Tensor:
        """Returns the logits in fp32 or wider. If `outputs` are that already, it overwrites them."""
        logits = outputs.float() if outputs.itemsize < 4 else outputs
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | None:
        """Returns the soft cap's derivative at these logits, if there is a cap."""
        return None if self.cap is None else 1 - (logits / self.cap).square_()

    def backward(self, grad: Tensor, slope: Tensor | None, grad_scale: float) -> Tensor:
        """Turns the logits' gradient into `grad_scale` times that of the head's output, in place."""
        grad = grad if slope is None else grad.mul_(slope)
        return grad if grad_scale * self.scale == 1 else grad.mul_(grad_scale * self.scale)


IDENTITY = LogitTransform()
