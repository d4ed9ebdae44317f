"""The scaling and soft cap that some models apply to their head's output to get logits."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    """Turns a head's output `x` into logits: `scale * x`, or with a soft cap `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, outputs: Tensor) -> Tensor:
        """Returns the logits, in fp32 or wider. If `outputs` are already fp32 or wider, they are overwritten."""
        logits = outputs.float() if outputs.itemsize < 4 else outputs
        if self.cap is not None:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | None:
        """Returns the soft cap's derivative at these logits, for `backward`, or None if there is no cap."""
        return None if self.cap is None else 1 - (logits / self.cap).square_()

    def backward(self, grad: Tensor, slope: Tensor | None, grad_scale: float) -> Tensor:
        """Turns the logits' gradient, in place, into the gradient of the head's output times `grad_scale`."""
        grad = grad if slope is None else grad.mul_(slope)
        return grad if grad_scale * self.scale == 1 else grad.mul_(grad_scale * self.scale)


IDENTITY = LogitTransform()
